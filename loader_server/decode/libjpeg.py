"""The libjpeg-turbo inside Pillow, through ctypes, to decode a window, which no wheel's Python API offers.

A fatal error in libjpeg ends the process, since Python cannot `longjmp`. So callers first show Pillow, which
can, whatever may be fatal. In a file with one scan that is the header alone: damage after it only warns.
They also ask `self_check` first whether the structs below are this library's.
"""

import ctypes
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_char, c_double, c_int, c_long, c_size_t, c_uint, c_void_p
from itertools import repeat
from typing import Any

import numpy as np
from PIL import _imaging, features

from loader_server.sample.reader import Pixels, Region

_ABIS = {"6.2": (62, 632), "8.0": (80, 656)}
"""The version, and the size of the main struct."""
_ABI = _ABIS.get(features.version("jpg") or "") if features.check_feature("libjpeg_turbo") else None

# The module's handle also finds the symbols of the libraries that it links. PyDLL keeps the GIL, which makes
# each of the few hundred calls for an image cheaper.
_lib = ctypes.PyDLL(_imaging.__file__)
AVAILABLE = _ABI is not None and ctypes.sizeof(c_void_p) == 8 and hasattr(_lib, "jpeg_crop_scanline")
_VERSION, _DECOMPRESS_BYTES = _ABI or (0, 0)

_RGB = 2
_ONE = c_int.from_param(1)
_MAX_ROWS = 65_536
_Message = CFUNCTYPE(None, c_void_p)


class _Errors(ctypes.Structure):
    _fields_ = (
        ("error_exit", c_void_p),
        ("emit_message", c_void_p),
        ("output_message", _Message),
        ("_unused", c_char * 104),
        ("num_warnings", c_long),
        ("_rest", c_char * 64),
    )


class _Codec(ctypes.Structure):
    """The start of `jpeg_decompress_struct`."""

    _fields_ = (
        ("err", POINTER(_Errors)),
        ("mem", c_void_p),
        ("_common", c_char * 32),
        ("image_width", c_uint),
        ("image_height", c_uint),
        ("num_components", c_int),
        ("jpeg_color_space", c_int),
        ("out_color_space", c_int),
        ("scale_num", c_uint),
        ("scale_denom", c_uint),
        ("output_gamma", c_double),
        ("_rest", c_char * 1024),
    )


_errors = _Errors()
_silence = _Message(lambda codec: None)
_row_addresses = np.zeros(_MAX_ROWS, np.uintp)
_row_numbers = np.arange(_MAX_ROWS, dtype=np.uintp)
_row_pointers: list[Any] = []
"""A ready-made argument for each item of `_row_addresses`."""
_libc = ctypes.CDLL(None)


def prepare() -> None:
    """Call before anything else here."""
    _lib.jpeg_std_error(byref(_errors))
    _errors.output_message = _silence
    _lib.jpeg_read_coefficients.restype = c_void_p
    _lib.jpeg_read_scanlines.restype = None
    _errors.error_exit = ctypes.cast(_libc.abort, c_void_p)  # Unlike `exit`, this logs a traceback.


@contextmanager
def _reading(data: bytes) -> Iterator[tuple[_Codec, Any]]:
    """A decoder that has read the header. It is always new: a used one remembers the last file's tables."""
    codec = _Codec(ctypes.pointer(_errors))
    handle = byref(codec)
    _lib.jpeg_CreateDecompress(handle, _VERSION, c_size_t(_DECOMPRESS_BYTES))
    try:
        _lib.jpeg_mem_src(handle, data, c_size_t(len(data)))
        _lib.jpeg_read_header(handle, 1)
        yield codec, handle
    finally:
        _lib.jpeg_destroy_decompress(handle)


def decode(data: bytes, window: Region, shrink: int, out: Pixels | None = None) -> Pixels:
    """A window of a single-scan JPEG as RGB. Rows above it are only parsed, and rows below it not read.

    Chroma is smoothed as if the window's sides were the image's, so ask for a margin. `out` is for whole rows.
    """
    top, left, height, width = window
    with _reading(data) as (codec, handle):
        codec.out_color_space, codec.scale_num, codec.scale_denom = _RGB, 1, shrink
        _lib.jpeg_start_decompress(handle)
        first, columns = c_uint(left), c_uint(width)
        _lib.jpeg_crop_scanline(handle, byref(first), byref(columns))  # Moves `first` left to a block.
        if top:
            _lib.jpeg_skip_scanlines(handle, top)
        shape = height, columns.value, 3
        pixels = np.empty(shape, np.uint8) if out is None else out
        assert pixels.shape == shape and pixels.flags.c_contiguous and pixels.flags.writeable
        np.multiply(_row_numbers[:height], 3 * columns.value, out=_row_addresses[:height])
        _row_addresses[:height] += pixels.ctypes.data
        for row in range(len(_row_pointers), height):
            _row_pointers.append(c_void_p.from_param(_row_addresses.ctypes.data + 8 * row))
        # libjpeg gives a row a call. `map` makes the calls without a Python loop.
        deque(map(_lib.jpeg_read_scanlines, repeat(handle, height), _row_pointers, repeat(_ONE)), 0)
    return pixels[:, left - first.value :]


def is_clean(data: bytes) -> bool:
    """Whether a file that Pillow decodes does so without a warning."""
    with _reading(data) as (_, handle):
        _lib.jpeg_read_coefficients(handle)
        return not _errors.num_warnings
