"""Resizing pixels."""

import functools
from typing import Any, Literal, cast

import cv2
import numpy as np
from PIL import Image

from loader_server.sample.reader import Pixels

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for this platform.
    simd = None
HAS_SIMD = simd is not None

Filter = Literal["nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"]
Box = tuple[float, float, float, float]
"""Top, left, bottom and right."""

REACH: dict[Filter, float] = {"bilinear": 1, "bicubic": 2, "box": 0.5, "hamming": 1, "lanczos": 3}
"""The radius of each antialiasing filter, in pixels of the coarser image."""

_NUDGE = 2e-10
"""Where a new pixel's centre falls exactly on an old one's, bicubic weights are 0, and the resizer then reads
outside its buffer. A box leaves 1e-9 of room for this."""
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resample(pixels: Pixels, height: int, width: int, kind: Filter, box: Box | None = None) -> Pixels:
    """Resize `box` of the pixels as Pillow does. The filter also reaches pixels around the box.

    A fourth channel is padding, and is dropped.
    """
    rows, columns, channels = pixels.shape
    if not HAS_SIMD or kind not in _SIMD_FILTERS:
        image = Image.fromarray(pixels[..., 0] if channels == 1 else _unpadded(pixels))
        area = (box[1], box[0], box[3], box[2]) if box else None
        return np.asarray(image.resize((width, height), _pillow_filter(kind), area)).reshape(
            height, width, -1
        )
    options = _options(kind)
    if box:
        options = options.copy()
        options.crop_box = simd.CropBox(box[1] + _NUDGE, box[0] + _NUDGE, box[3] - box[1], box[2] - box[0])
    result = _canvas(height, width, channels)
    _resizer().resize(simd.ImageData(columns, rows, _pixel_type(channels), pixels.tobytes()), result, options)
    return _unpadded(np.ndarray((height, width, channels), np.uint8, result.get_buffer()))


def _unpadded(pixels: Pixels) -> Pixels:
    return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)) if pixels.shape[2] == 4 else pixels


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
    return simd.Resizer()


@functools.cache
def _options(kind: Filter) -> Any:
    return simd.ResizeOptions(
        simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[kind]]), use_alpha=False
    )


@functools.cache
def _pixel_type(channels: int) -> Any:
    return simd.PixelType["U8" if channels == 1 else f"U8x{channels}"]


@functools.lru_cache(maxsize=4)
def _canvas(height: int, width: int, channels: int) -> Any:
    return simd.ImageData(width, height, _pixel_type(channels))
