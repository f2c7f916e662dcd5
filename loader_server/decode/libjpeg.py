"""The libjpeg-turbo inside Pillow, through ctypes, for the two things that no wheel's Python API offers:
decoding a window, and rewriting a file with restart markers.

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

_ABIS = {"6.2": (62, 632, 520, 280), "8.0": (80, 656, 584, 316)}
"""The version, the sizes of the two main structs, and the offset of the compressor's `restart_interval`."""
_ABI = _ABIS.get(features.version("jpg") or "") if features.check_feature("libjpeg_turbo") else None

# The module's handle also finds the symbols of the libraries that it links. PyDLL keeps the GIL, which makes
# each of the few hundred calls for an image cheaper.
_lib = ctypes.PyDLL(_imaging.__file__)
AVAILABLE = _ABI is not None and ctypes.sizeof(c_void_p) == 8 and hasattr(_lib, "jpeg_crop_scanline")
_VERSION, _DECOMPRESS_BYTES, _COMPRESS_BYTES, _RESTART_AT = _ABI or (0, 0, 0, 0)
_OPTIMIZE_AT = {62: 264, 80: 296}.get(_VERSION, 0)
_JPEG_WIDTH_AT = 80  # From version 7 on, this field and not `image_width` goes into the frame header.

_COLOUR_SPACES = {3: 2, 4: 7}
"""RGB and RGBX, by their number of channels."""
_ONE = c_int.from_param(1)
_MAX_ROWS = 65_536
_ONE_ALLOCATION = 900_000_000
"""Up to about this many bytes, libjpeg keeps the rows of an array end to end."""
_Message = CFUNCTYPE(None, c_void_p)
_RequestBlocks = CFUNCTYPE(c_void_p, c_void_p, c_int, c_int, c_uint, c_uint, c_uint)


class _Errors(ctypes.Structure):
    _fields_ = (
        ("error_exit", c_void_p),
        ("emit_message", c_void_p),
        ("output_message", _Message),
        ("_unused", c_char * 104),
        ("num_warnings", c_long),
        ("_rest", c_char * 64),
    )


class _Memory(ctypes.Structure):
    _fields_ = (
        ("_unused", c_void_p * 5),
        ("request_virt_barray", c_void_p),
        ("_unused_too", c_void_p * 2),
        (
            "access_virt_barray",
            CFUNCTYPE(POINTER(POINTER(ctypes.c_int16)), c_void_p, c_void_p, c_uint, c_uint, c_int),
        ),
    )


class _Codec(ctypes.Structure):
    """The start of `jpeg_decompress_struct`. Up to `image_height`, `jpeg_compress_struct` is the same."""

    _fields_ = (
        ("err", POINTER(_Errors)),
        ("mem", POINTER(_Memory)),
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


def decode(data: bytes, window: Region, shrink: int, channels: int) -> Pixels:
    """A window of a single-scan JPEG as RGB. Rows above it are only parsed, and rows below it not read.

    Chroma is smoothed as if the window's sides were the image's, so ask for a margin.
    """
    top, left, height, width = window
    with _reading(data) as (codec, handle):
        codec.out_color_space, codec.scale_num, codec.scale_denom = _COLOUR_SPACES[channels], 1, shrink
        _lib.jpeg_start_decompress(handle)
        first, columns = c_uint(left), c_uint(width)
        _lib.jpeg_crop_scanline(handle, byref(first), byref(columns))  # Moves `first` left to a block.
        if top:
            _lib.jpeg_skip_scanlines(handle, top)
        pixels = np.empty((height, columns.value, channels), np.uint8)
        np.multiply(_row_numbers[:height], channels * columns.value, out=_row_addresses[:height])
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


def add_restarts(data: bytes, interval: int, width: int) -> bytes | None:
    """A file that Pillow decodes, rewritten losslessly as one scan with a marker every `interval` MCUs.

    It is padded on the right to `width`, by less than `interval` MCUs. None if the file is damaged.
    """
    with _reading(data) as (source, reader):
        memory = source.mem.contents
        request, planes = _RequestBlocks(memory.request_virt_barray), []

        def request_wider(codec: int, pool: int, zeroed: int, blocks: int, rows: int, at_once: int) -> Any:
            blocks += 4 * interval  # An MCU is at most 4 blocks wide.
            planes.append((request(codec, pool, 1, blocks, rows, rows), rows, blocks))
            return planes[-1][0]

        wider = _RequestBlocks(request_wider)
        memory.request_virt_barray = ctypes.cast(wider, c_void_p)
        coefficients = c_void_p(_lib.jpeg_read_coefficients(reader))
        if _errors.num_warnings or not all(_can_be_written(source, *plane) for plane in planes):
            return None
        target = _Codec(ctypes.pointer(_errors))
        writer, output, size = byref(target), c_void_p(), c_size_t()
        _lib.jpeg_CreateCompress(writer, _VERSION, c_size_t(_COMPRESS_BYTES))
        try:
            _lib.jpeg_mem_dest(writer, byref(output), byref(size))
            _lib.jpeg_copy_critical_parameters(reader, writer)
            target.image_width = width
            if _VERSION >= 70:
                c_uint.from_buffer(target, _JPEG_WIDTH_AT).value = width
            c_int.from_buffer(target, _OPTIMIZE_AT).value = 1
            c_uint.from_buffer(target, _RESTART_AT).value = interval
            _lib.jpeg_write_coefficients(writer, coefficients)
            _lib.jpeg_finish_compress(writer)
            return ctypes.string_at(output, size.value)
        finally:
            _lib.jpeg_destroy_compress(writer)
            _libc.free(output)


def _can_be_written(codec: _Codec, plane: int, rows: int, blocks: int) -> bool:
    """Damage can leave coefficients that decode without a warning, but that are fatal to the encoder."""
    if rows * blocks * 128 > _ONE_ALLOCATION:
        return False
    first_row = codec.mem.contents.access_virt_barray(byref(codec), plane, 0, rows, 1)[0]
    values = np.ctypeslib.as_array(first_row, (rows * blocks, 64))
    above_floor = values.min() > -1024 or (values[:, 0].min() == -1024 and values[:, 1:].min() > -1024)
    return bool(values.max() < 1024 and above_floor)
