"""A sample's masks, boxes and other fields as plain data. Entries outlive their writer, so none is a pickle."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from loader_server.sample.field import Field

_TUPLE, _ARRAY, _SCALAR, _FIELD = range(4)


def pack_fields(fields: dict[str, Field]) -> bytes | None:
    """None unless they are dataclasses of numbers, text, arrays, containers of those, and other fields."""
    try:
        return _pack(fields)
    except (TypeError, ValueError, OverflowError):
        return None


def unpack_fields(packed: bytes) -> dict[str, Field] | None:
    """None if this process does not have one of the types of field, or has it with other attributes."""
    try:
        fields: dict[str, Field] = _unpack(packed)
    except (TypeError, ValueError, KeyError):
        return None
    return fields


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_to_extension, strict_types=True)
    return packed


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=_from_extension, strict_map_key=False)


def _to_extension(value: object) -> Any:
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        parts = [value.dtype.str, list(value.shape), value.tobytes()]
        return msgpack.ExtType(_SCALAR if isinstance(value, np.generic) else _ARRAY, _pack(parts))
    if isinstance(value, Field) and dataclasses.is_dataclass(value):
        attributes = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return msgpack.ExtType(_FIELD, _pack([_name(type(value)), attributes]))
    raise TypeError(f"{type(value).__name__} is not plain data")


def _from_extension(code: int, packed: bytes) -> object:
    parts = _unpack(packed)
    if code == _TUPLE:
        return tuple(parts)
    if code == _FIELD:
        return {_name(kind): kind for kind in _subclasses(Field)}[parts[0]](**parts[1])
    array = np.frombuffer(parts[2], parts[0]).reshape(parts[1])
    return array[()] if code == _SCALAR else array


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
