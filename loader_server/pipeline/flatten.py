"""Takes a sample apart into its structure and its leaves."""

import functools
import sys
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_protocol.codec import pack_layout
from loader_protocol.samples import Dtype, Finish, Layout, Plain
from loader_server.errors import ServerError
from loader_server.pipeline.leaves import AsTensor, Each, Finished

_DTYPES: dict[np.dtype[Any], Dtype] = {np.dtype(n): n for n in typing.get_args(Dtype) if n != "bfloat16"}
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}

Outline = tuple[Any, ...]
"""The arguments of a `Layout`, as nested tuples, which are much quicker to make and compare."""


class Flat(NamedTuple):
    outline: Outline
    arrays: list[NDArray[Any] | Finished]
    values: list[Plain]


def flatten(sample: object) -> Flat:
    arrays: list[NDArray[Any] | Finished] = []
    values: list[Plain] = []
    return Flat(_walk(sample, arrays, values), arrays, values)


@functools.lru_cache(maxsize=256)
def packed_layout(outline: Outline) -> bytes:
    return pack_layout(_layout(outline))


def _layout(outline: Outline) -> Layout:
    kind, children, *rest = outline
    return Layout(kind, tuple(map(_layout, children)), *rest)


def _walk(value: Any, arrays: list[NDArray[Any] | Finished], values: list[Plain]) -> Outline:
    if type(value) is Finished:
        arrays.append(value)
        height, width, channels = value.pixels.shape
        erased = () if value.erased is None else (_walk(value.erased, arrays, values),)
        return ("tensor", erased, (), "", "uint8", (channels, height, width), value.finish)
    if isinstance(value, tuple | list):
        children = tuple([_walk(item, arrays, values) for item in value])
        if hasattr(value, "_fields"):
            return ("namedtuple", children, tuple(value._fields), type(value).__name__)
        return ("tuple" if isinstance(value, tuple) else "list", children)
    if value is None or isinstance(value, str | bytes):
        values.append(value if value is None or isinstance(value, bytes) else _text(value))
        return ("value", ())
    if isinstance(value, np.generic):
        return _array("number", np.asarray(value), arrays)
    if isinstance(value, np.ndarray):
        return _array("ndarray", value, arrays)
    for kind, dtype in _NUMBERS.items():
        if isinstance(value, kind):
            return _array("number", np.array(value, dtype), arrays)
    if isinstance(value, Mapping):
        return ("dict", tuple([_walk(item, arrays, values) for item in value.values()]), _keys(value))
    if type(value) is Each:
        return ("each", (_walk(value.value, arrays, values),))
    if type(value) is AsTensor:
        return (*_array("tensor", value.array, arrays), Finish(value.dtype) if value.dtype else None)
    if isinstance(value, Image.Image):
        return _pillow(value, arrays, values)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor)
        if plain.dtype != torch.bfloat16:
            return _array("tensor", plain.numpy(force=True), arrays)
        arrays.append(plain.view(torch.int16).numpy(force=True))
        return ("tensor", (), (), "", "bfloat16", tuple(plain.shape))
    raise ServerError(
        f"holds a {type(value).__name__}, which cannot be sent. Return tensors, arrays, numbers, strings, None "
        "and Pillow images, in tuples, lists and dicts."
    )


def _text(value: str) -> str:
    """A plain string that the codec is sure to take."""
    return value.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _keys(mapping: Mapping[Any, Any]) -> tuple[Plain, ...]:
    keys = tuple(key.item() if isinstance(key, np.generic) else key for key in mapping)
    if not all(isinstance(key, Plain) for key in keys):
        raise ServerError(f"holds a dict with the keys {list(keys)!r:.80}. Use strings or numbers as keys.")
    return keys


def _array(kind: str, array: NDArray[Any], arrays: list[NDArray[Any] | Finished]) -> Outline:
    dtype = _DTYPES.get(array.dtype) or _DTYPES.get(array.dtype.newbyteorder("="))
    if dtype is None:
        raise ServerError(f"holds an array of {array.dtype}, which has no tensor type. Make it a list.")
    arrays.append(array if array.dtype.isnative else array.astype(dtype))
    return (kind, (), (), "", dtype, array.shape)


def _pillow(image: Image.Image, arrays: list[NDArray[Any] | Finished], values: list[Plain]) -> Outline:
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == np.uint8:
        return _walk(Finished(pixels), arrays, values)
    if pixels.dtype == np.bool_:  # Pillow stores True as 255, which torch would misread.
        pixels = pixels.view(np.uint8) != 0
    return _array("tensor", pixels.transpose(2, 0, 1), arrays)
