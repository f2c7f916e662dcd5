"""Answers a decoder that gives a whole array from the cache, with the same type, shape and strides."""

import os
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_server.intercept.cached import (
    bytes_identity,
    file_identity,
    find_bytes,
    is_active,
    is_settled,
    keep_bytes,
    key_of,
    open_regular,
)
from loader_server.intercept.session import current, sped_up
from loader_server.runtime.inputs.reads import note_unread
from loader_server.sample.reader import Pixels

_LAYOUT = struct.Struct("<8sq3q3q")
"""The type and the number of axes, and then the shape and the strides, each padded with zeros."""
_MOST_AXES = 3


def decoded(name: str, source: Any, flags: object, decode: Callable[[], Any]) -> Any:
    """`source` is a path or an array of bytes. `flags` has the library's version, and whatever else counts."""
    if not (is_active() and current.cache):
        return decode()
    identity, size = None, 0
    if isinstance(source, str | os.PathLike):
        if file := open_regular(source):
            with file:
                identity, size = file_identity(file), os.fstat(file.fileno()).st_size
    elif isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.flags.c_contiguous:
        identity = source.size and bytes_identity(source.reshape(-1).data)
    if not identity:
        return decode()
    key = key_of(identity, (name, flags))
    if (found := find_bytes(key, _unpack)) is not None:
        current.counts.hits += 1
        sped_up[name] += 1
        note_unread(size)
        return found
    current.counts.misses += 1
    settled = isinstance(source, np.ndarray) or is_settled(file)
    began = time.thread_time()
    array = decode()
    if settled and isinstance(array, np.ndarray) and 0 < array.ndim <= _MOST_AXES:
        in_memory = array.transpose(np.argsort(array.strides)[::-1])
        if in_memory.flags.c_contiguous and array.size:
            padding = (0,) * (_MOST_AXES - array.ndim)
            axes = *array.shape, *padding, *array.strides, *padding
            layout = _LAYOUT.pack(array.dtype.str.encode(), array.ndim, *axes)
            keep_bytes(key, time.thread_time() - began, layout, in_memory.reshape(-1).view(np.uint8).data)
    return array


def _unpack(packed: Pixels) -> NDArray[Any]:
    dtype, axes, *numbers = _LAYOUT.unpack_from(packed.data)
    shape, strides = numbers[:axes], numbers[_MOST_AXES : _MOST_AXES + axes]
    array = np.ndarray(shape, dtype.rstrip(b"\0").decode(), packed.data, _LAYOUT.size, strides).copy("K")
    # NumPy chooses the stride of an axis of length 1 for itself.
    return (
        array
        if list(array.strides) == strides
        else np.ndarray(shape, array.dtype, array.ravel("K"), 0, strides)
    )
