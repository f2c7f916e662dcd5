"""Resizing pixels.

The SIMD resizer is fastest down the columns of a grey image, and reads and writes Pillow's images in place. So
arrays are shown to it as grey images with a column for each byte, and are transposed between the two passes.
Asked for both at once, it also reads outside its buffer where bicubic weights are 0.
"""

import ctypes
import functools
from typing import Any, Literal, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, _imaging

from loader_server.runtime.logs import log
from loader_server.runtime.subprocesses import passes_in_subprocess
from loader_server.sample.reader import Pixels

try:
    import cykooz_resizer as simd
    from cykooz_resizer.rust_lib import PilImageWrapper, RustResizer
except ImportError:  # It has no wheel for this platform.
    simd = None

Filter = Literal["nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"]

REACH: dict[Filter, float] = {"bilinear": 1, "bicubic": 2, "box": 0.5, "hamming": 1, "lanczos": 3}
"""The radius of each antialiasing filter, in pixels of the coarser image."""

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_BAND = 96
"""Rows that are transposed at a time, so that they stay in the CPU's cache."""
_Memory = ctypes.c_char * (1 << 46)
"""Pillow maps only contiguous buffers, and wants the last row's whole stride, which it never reads."""


class Axis(NamedTuple):
    """What becomes of the rows, or of the columns."""

    length: int
    span: tuple[float, float] | None = None
    """The start and end of the part that is resized. The filter also reaches pixels around it."""
    flipped: bool = False


@functools.cache
def has_simd() -> bool:
    """The resizer reads Pillow's structs, so it is tried in a child. Call this before forking workers."""
    if simd is None:
        return False
    if not (passed := passes_in_subprocess(_agrees_with_pillow)):
        log.warning(
            "cykooz.resizer does not work with this Pillow, so resizing is slower. Upgrade it, or install a "
            "Pillow as old as it is."
        )
    return passed


def resample(
    pixels: Pixels, rows: Axis, columns: Axis, kind: Filter, planar: bool = False, columns_first: bool = False
) -> Pixels:
    """Resize as Pillow does, to within a level or two. With `planar`, the result may be a view of planes.

    Each pass rounds and clips, so where a filter overshoots, their order matters.
    """
    if kind in _SIMD_FILTERS and has_simd():
        return _resample_with_simd(pixels, rows, columns, kind, planar, columns_first)
    return _resample_with_pillow(pixels, rows, columns, kind)


def _resample_with_pillow(pixels: Pixels, rows: Axis, columns: Axis, kind: Filter) -> Pixels:
    height, width, channels = pixels.shape
    (top, bottom), (left, right) = rows.span or (0, height), columns.span or (0, width)
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    image = image.resize((columns.length, rows.length), _pillow_filter(kind), (left, top, right, bottom))
    if rows.flipped:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if columns.flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image).reshape(rows.length, columns.length, channels)


def _resample_with_simd(
    pixels: Pixels, rows: Axis, columns: Axis, kind: Filter, planar: bool, columns_first: bool
) -> Pixels:
    height, width, channels = pixels.shape
    lines = pixels.reshape(height, width * channels)
    if lines.strides[1] != 1 or lines.strides[0] < width * channels:
        lines = lines.copy()
    if not columns_first:
        lines = _resize_lines(lines, rows, kind)
    turned = _resize_lines(_transpose(lines).reshape(width, -1), columns, kind)  # Column, channel, row.
    if planar and not columns_first:
        return _transpose(turned).reshape(channels, rows.length, -1).transpose(1, 2, 0)
    lines = _transpose(turned.reshape(columns.length * channels, -1))
    if columns_first:
        lines = _resize_lines(lines, rows, kind)
    return lines.reshape(rows.length, columns.length, channels)


def _transpose(lines: Pixels) -> Pixels:
    return cast(Pixels, cv2.transpose(lines))


def _resize_lines(lines: Pixels, axis: Axis, kind: Filter) -> Pixels:
    options, width = _options(kind), lines.shape[1]
    if axis.span:
        options = options.copy().set_crop_box(0, axis.span[0], width, axis.span[1] - axis.span[0])
    result = np.empty((axis.length, width), np.uint8)
    source, target = _GreyImage(lines, False), _GreyImage(result, axis.flipped)
    _resizer().resize_pil(PilImageWrapper(source), PilImageWrapper(target), options)
    return result


class _GreyImage:
    """As much of a Pillow image as the resizer asks for. A real one takes as long to make as a small resize."""

    __slots__ = ("_core", "size")
    mode = "L"

    def __init__(self, lines: Pixels, flipped: bool) -> None:
        self.size = lines.shape[1], lines.shape[0]
        memory: Any = lines if lines.flags.c_contiguous else _Memory.from_address(lines.ctypes.data)
        layout = "L", lines.strides[0], -1 if flipped else 1
        self._core = _imaging.map_buffer(memory, self.size, "raw", 0, layout)

    def load(self) -> None:
        pass

    def getim(self) -> object:
        return self._core.ptr


def _agrees_with_pillow() -> bool:
    pixels = (np.arange(40 * 50 * 3) ** 2 % 251).astype(np.uint8).reshape(40, 50, 3)[3:, 5:]
    task: tuple[Pixels, Axis, Axis, Filter] = pixels, Axis(20, (2, 30), True), Axis(30), "bilinear"
    difference = _resample_with_simd(*task, False, False) - _resample_with_pillow(*task).astype(np.int16)
    return bool(np.abs(difference).max() <= 2)


def resample_nearest(values: Pixels, height: int, width: int) -> Pixels:
    """NumPy picks whole rows much faster than single values. The axis of a lone channel is dropped."""
    rows, columns = nearest(values.shape[0], height), nearest(values.shape[1], width)
    bands = (values[rows[top : top + _BAND]] for top in range(0, height, _BAND))
    return np.concatenate([_transpose(_transpose(band).take(columns, 0)) for band in bands])


@functools.lru_cache(maxsize=1024)
def nearest(length: int, resized: int) -> NDArray[np.intp]:
    """The pixel under each new pixel's centre. Summed step by step, as Pillow does, so that ties agree."""
    steps = np.full(resized, length / resized)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)


def resample_aliased(pixels: Pixels, height: int, width: int, kind: Filter) -> Pixels:
    """As torchvision resizes tensors with `antialias=False`."""
    method = cv2.INTER_CUBIC if kind == "bicubic" else cv2.INTER_LINEAR
    return cast(Pixels, cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1))


def resample_floats(values: Pixels, height: int, width: int, kind: Filter) -> Pixels:
    planes = map(Image.fromarray, np.moveaxis(values, 2, 0).astype(np.float32))
    return np.dstack([np.asarray(plane.resize((width, height), _pillow_filter(kind))) for plane in planes])


def _pillow_filter(kind: Filter) -> Image.Resampling:
    return Image.Resampling[kind.partition("-")[0].upper()]


@functools.cache
def _resizer() -> Any:
    return RustResizer()


@functools.cache
def _options(kind: Filter) -> Any:
    algorithm = simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[kind]])
    return simd.ResizeOptions(algorithm, use_alpha=False).rust_options
