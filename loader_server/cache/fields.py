"""A sample's masks, boxes and other fields as plain data. Entries outlive their writer, so none is a pickle."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from loader_server.sample.field import Field

_TUPLE, _ARRAY, _SCALAR, _FIELD, _BITS = range(5)
_FEWEST_BITS = 1 << 14
"""A larger array of zeros and ones, such as the masks of an image's objects, is kept in an eighth of its size."""


def pack_fields(fields: dict[str, Field]) -> bytes | None:
    """None unless they are dataclasses of numbers, text, arrays, containers of those, and other fields."""
    buffers: list[bytes] = []  # They stay outside the tree, each level of which would copy them.
    try:
        packed: bytes = msgpack.packb([_pack(fields, buffers), buffers])
    except (TypeError, ValueError, OverflowError):
        return None
    return packed


def unpack_fields(packed: bytes | memoryview) -> dict[str, Field] | None:
    """None if this process does not have one of the types of field, or has it with other attributes."""
    try:
        fields: dict[str, Field] = _unpack(*msgpack.unpackb(packed))
    except (TypeError, ValueError, KeyError):
        return None
    return fields


def _pack(value: object, buffers: list[bytes]) -> bytes:
    packed: bytes = msgpack.packb(value, default=partial(_to_extension, buffers), strict_types=True)
    return packed


def _unpack(packed: bytes, buffers: list[bytes]) -> Any:
    return msgpack.unpackb(packed, ext_hook=partial(_from_extension, buffers), strict_map_key=False)


def _to_extension(buffers: list[bytes], value: object) -> Any:
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, _pack(list(value), buffers))
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        array: NDArray[Any] = np.asarray(value)
        is_bits = array.dtype == np.uint8 and array.size > _FEWEST_BITS and array.max() <= 1
        code = _BITS if is_bits else _SCALAR if isinstance(value, np.generic) else _ARRAY
        buffers.append((np.packbits(array) if is_bits else array).tobytes())
        return msgpack.ExtType(code, _pack([value.dtype.str, list(value.shape), len(buffers) - 1], buffers))
    if isinstance(value, Field) and dataclasses.is_dataclass(value):
        attributes = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return msgpack.ExtType(_FIELD, _pack([_name(type(value)), attributes], buffers))
    raise TypeError(f"{type(value).__name__} is not plain data")


def _from_extension(buffers: list[bytes], code: int, packed: bytes) -> object:
    parts = _unpack(packed, buffers)
    if code == _TUPLE:
        return tuple(parts)
    if code == _FIELD:
        return {_name(kind): kind for kind in _subclasses(Field)}[parts[0]](**parts[1])
    dtype, shape, number = parts
    array = np.frombuffer(buffers[number], dtype)
    array = (np.unpackbits(array, count=math.prod(shape)) if code == _BITS else array).reshape(shape)
    return array[()] if code == _SCALAR else array


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
