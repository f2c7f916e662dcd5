"""Changes of colour on uint8 pixels, which round as Pillow's do."""

import functools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Height x width x 1 or 3 channels. In a result the axis of a lone channel may be missing."""

_DOWN = -0.4999
"""Added to a value that OpenCV will round, since Pillow rounds down."""
_LEVELS = np.arange(256, dtype=np.uint8)
_LUMA = np.array([[0.299, 0.587, 0.114]])
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def grey(pixels: Array, channels: int = 1) -> Array:
    """Takes floats too."""
    if pixels.shape[2] == 3:
        floats = pixels.dtype != np.uint8
        pixels = cv2.transform(pixels, _LUMA) if floats else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return pixels if channels == 1 else cv2.merge([pixels] * 3)


def brightness(pixels: Array, factor: float) -> Array:
    return cv2.addWeighted(pixels, factor, pixels, 0, _DOWN)


def contrast(pixels: Array, factor: float) -> Array:
    mean = int(cv2.mean(grey(pixels))[0] + 0.5)
    return cv2.addWeighted(pixels, factor, pixels, 0, mean * (1 - factor) + _DOWN)


def saturation(pixels: Array, factor: float) -> Array:
    return pixels if pixels.shape[2] == 1 else _blend(pixels, grey(pixels, 3), factor)


def sharpness(pixels: Array, factor: float) -> Array:
    smooth = cv2.filter2D(pixels, -1, _SMOOTH).reshape(pixels.shape)
    smooth[[0, -1]], smooth[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return _blend(pixels, smooth, factor)


def hue(pixels: Array, turn: float) -> Array:
    """OpenCV's uint8 hue has other steps than Pillow's, so the way there goes through floats."""
    height, width, channels = pixels.shape
    if channels == 1:
        return pixels
    exact = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV).reshape(height, -1)
    scales, hues = _hsv_rows(width)
    exact *= scales
    levels = exact.astype(np.uint8)
    levels += hues * np.uint8(int(turn * 255) % 256)
    return cv2.cvtColor(levels.reshape(pixels.shape), cv2.COLOR_HSV2RGB_FULL)


def solarize(pixels: Array, threshold: float) -> Array:
    return cv2.LUT(pixels, np.where(threshold > _LEVELS, _LEVELS, ~_LEVELS))


def posterize(pixels: Array, bits: float) -> Array:
    return pixels & np.uint8(256 - 2 ** (8 - int(bits)))


def autocontrast(pixels: Array) -> Array:
    low, high = pixels.min(0).min(0), pixels.max(0).max(0)
    flat = low == high
    scale = 255 / np.where(flat, 255, high - low)
    return _look_up(pixels, _LEVELS[:, None] * scale - np.where(flat, 0, low) * scale)


def equalize(pixels: Array) -> Array:
    tables = []
    for channel in range(pixels.shape[2]):
        counts = cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts
        transform = darker[counts.nonzero()[0][-1]] // 255
        tables.append((darker + transform // 2) // transform if transform else _LEVELS)
    return _look_up(pixels, np.stack(tables, 1))


def _blend(pixels: Array, other: Array, factor: float) -> Array:
    return cv2.addWeighted(pixels, factor, other, 1 - factor, _DOWN)


def _look_up(pixels: Array, tables: Array) -> Array:
    """`tables` has a column for each channel."""
    return cv2.LUT(pixels, tables.clip(0, 255).astype(np.uint8)[None])


@functools.lru_cache(maxsize=16)
def _hsv_rows(width: int) -> tuple[Array, Array]:
    """Whole rows, since NumPy is slow to broadcast three numbers. The excess keeps whole levels whole."""
    scales = np.array([255 / 360, 255, 1]) * (1 + 3e-7)
    return np.tile(scales.astype(np.float32), width), np.tile(np.array([1, 0, 0], np.uint8), width)
