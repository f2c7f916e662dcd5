"""Tells values apart by what they hold. Their `str` would not: NumPy's leaves out the middle of an array."""

import enum
import os
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import xxhash

from loader_protocol.hashing import digest
from loader_server.errors import ServerError


def identity(*values: object) -> str:
    """Equal for equal values in any process, and different for all others."""
    return digest(canonical(values))


def canonical(value: Any, above: tuple[int, ...] = ()) -> Any:
    """The value as JSON-like data. Such data stays as it is."""
    if value is None or (isinstance(value, bool | int | float | str) and not isinstance(value, enum.Enum)):
        return value
    if id(value) in above:
        return {"\0cycle": above.index(id(value))}
    above = (*above, id(value))
    if isinstance(value, list | tuple):
        return [canonical(item, above) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: canonical(item, above) for key, item in value.items()}
    return {f"\0{type(value).__qualname__}": canonical(_parts(value, above), above)}


def _parts(value: Any, above: tuple[int, ...]) -> object:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(digest(canonical(item, above)) for item in value)
    if isinstance(value, bytes | bytearray):
        return xxhash.xxh3_128_hexdigest(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return value.__module__, value.__qualname__
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return str(value.dtype), value.shape, value.detach().cpu().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.descr, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    try:
        reduced = value.__reduce_ex__(4)  # What pickle would send to the server.
    except TypeError as error:
        raise ServerError(f"a {type(value).__name__} cannot be given to the server: {error}.") from None
    return (
        reduced if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]
    )
