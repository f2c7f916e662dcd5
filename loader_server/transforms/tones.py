"""Changes of colour on uint8 pixels, which round as Pillow's do."""

import functools
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]
"""Height x width x 1 or 3 channels. In a result the axis of a lone channel may be missing."""

_BIAS = (
    0.0001 if Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75).getbbox() else -0.4999
)
"""Added to a blend that OpenCV will round to even. Pillow rounds halves up, and its older releases round down."""
_CENTRE = 256 * 512 + 256
"""Where grey is in the table of hues."""
_LUMA = np.array([[0.299, 0.587, 0.114]])


def grey(pixels: Array, channels: int = 1) -> Array:
    """Takes floats too."""
    if pixels.shape[2] == 3:
        floats = pixels.dtype != np.uint8
        pixels = cv2.transform(pixels, _LUMA) if floats else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return pixels if channels == 1 else cv2.merge([pixels] * 3)


def brightness(pixels: Array, factor: float) -> Array:
    return cv2.addWeighted(pixels, factor, pixels, 0, _BIAS)


def contrast(pixels: Array, factor: float) -> Array:
    mean = int(cv2.mean(grey(pixels))[0] + 0.5)
    return cv2.addWeighted(pixels, factor, pixels, 0, mean * (1 - factor) + _BIAS)


def saturation(pixels: Array, factor: float) -> Array:
    return pixels if pixels.shape[2] == 1 else _blend(pixels, grey(pixels, 3), factor)


def sharpness(pixels: Array, factor: float) -> Array:
    """Pillow smooths with a box of 3 x 3 whose centre counts five times, and leaves the edge as it is."""
    sums: Array = cv2.boxFilter(pixels, cv2.CV_16U, (3, 3), normalize=False).reshape(pixels.shape)
    sums += pixels.astype(np.uint16) * 4
    smooth = cv2.convertScaleAbs(sums, alpha=1 / 13).reshape(pixels.shape)
    for edge in np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]:
        smooth[edge] = pixels[edge]
    return _blend(pixels, smooth, factor)


def hue(pixels: Array, turn: float) -> Array:
    """OpenCV's uint8 hue has other steps than Pillow's, so the way there goes through Pillow's own answers."""
    if pixels.shape[2] == 1:
        return pixels
    red, green, blue = cv2.split(pixels)
    most, least = cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)
    rows = np.left_shift(most - least, 8, dtype=np.uint16)
    # The hue follows from the two differences, and the saturation from the range and the largest channel.
    place = (red.astype(np.int32) - green) * 512 + (blue.astype(np.int32) - green)
    hues, saturations = _hsv_tables()
    turned = hues.take(place + _CENTRE) + np.uint8(int(turn * 255) % 256)
    return cv2.cvtColor(cv2.merge([turned, saturations.take(rows + most), most]), cv2.COLOR_HSV2RGB_FULL)


def invert(pixels: Array) -> Array:
    return ~pixels


def solarize(pixels: Array, threshold: float) -> Array:
    return cv2.bitwise_xor(pixels, cv2.threshold(pixels, math.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)[1])


def solarize_add(pixels: Array, levels: float) -> Array:
    """Brightens the darker half of the levels."""
    return cv2.add(pixels, cv2.threshold(pixels, 127, levels, cv2.THRESH_BINARY_INV)[1])


def posterize(pixels: Array, bits: float) -> Array:
    return pixels & np.uint8(256 - 2 ** (8 - int(bits)))


def permute(pixels: Array, *order: float) -> Array:
    planes = cv2.split(pixels)
    return pixels if len(planes) == 1 else cv2.merge([planes[int(channel)] for channel in order])


def autocontrast(pixels: Array) -> Array:
    return cv2.merge([_stretched(plane) for plane in cv2.split(pixels)])


def _stretched(plane: Array) -> Array:
    low, high = int(plane.min()), int(plane.max())
    if high - low in (0, 255):
        return plane
    return _look_up(plane, np.arange(-low, 256 - low) * 255 // (high - low))


def equalize(pixels: Array) -> Array:
    return cv2.merge([_equalized(plane) for plane in cv2.split(pixels)])


def _equalized(plane: Array) -> Array:
    counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    darker = counts.cumsum() - counts
    step = darker[counts.nonzero()[0][-1]] // 255
    return _look_up(plane, (darker + step // 2) // step) if step else plane


def _blend(pixels: Array, other: Array, factor: float) -> Array:
    return cv2.addWeighted(pixels, factor, other, 1 - factor, _BIAS)


def _look_up(plane: Array, table: Array) -> Array:
    return cv2.LUT(plane, np.minimum(np.maximum(table, 0), 255).astype(np.uint8))


@functools.cache
def _hsv_tables() -> tuple[Array, Array]:
    def hsv(*channels: Array) -> Array:
        return np.asarray(Image.fromarray(np.dstack(channels).astype(np.uint8)).convert("HSV"))

    red, blue = np.mgrid[-256:256, -256:256]
    green = np.maximum(0, -np.minimum(red, blue))
    spread, most = np.mgrid[:256, :256]
    hues = hsv(red + green, green, blue + green)[..., 0]
    return hues.flatten(), hsv(most, most, most - spread)[..., 1].flatten()
