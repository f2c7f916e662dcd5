"""Affine maps, and moving pixels by them as Pillow does.

A matrix is 2 x 3 and takes old (x, y, 1) to new (x, y). The first pixel covers 0 to 1.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
WarpFilter = Literal["nearest", "bilinear", "bicubic"]

_FLAGS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_TIE = 2e-4
"""A point on the line between two pixels belongs to the second. OpenCV alone would pick the even one."""


def affine(
    center: Sequence[float],
    angle: float = 0,
    shift: Sequence[float] = (0, 0),
    scale: float = 1,
    shear: Sequence[float] = (0, 0),
) -> Matrix:
    """Shear along y and then x, turn clockwise and scale, all about `center`; then shift. In degrees."""
    cos, sin = scale * math.cos(math.radians(angle)), scale * math.sin(math.radians(angle))
    across, down = math.tan(math.radians(shear[0])), math.tan(math.radians(shear[1]))
    a, c = cos + sin * down, sin - cos * down
    b, d = -a * across - sin, cos - c * across
    x, y = center
    return np.array([[a, b, x + shift[0] - a * x - b * y], [c, d, y + shift[1] - c * x - d * y]])


def corners_moved(boxes: NDArray[np.float64], matrix: Matrix) -> NDArray[np.float64]:
    """The upright boxes around the moved corners of boxes given as (left, top, right, bottom)."""
    corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    return np.hstack([corners.min(1), corners.max(1)])


def warp(
    pixels: NDArray[Any], matrix: Matrix, height: int, width: int, kind: WarpFilter, fill: Sequence[float]
) -> NDArray[Any]:
    """A pixel whose centre comes from outside is `fill`. The others never blend with it."""
    back: NDArray[Any] = cv2.invertAffineTransform(matrix)
    back[:, 2] += (back[:, 0] + back[:, 1] - 1) / 2 + _TIE  # OpenCV counts from the first pixel's centre.

    def move(source: NDArray[Any], flag: int, border: int, value: Sequence[float]) -> NDArray[Any]:
        return cv2.warpAffine(source, back, (width, height), None, flag | cv2.WARP_INVERSE_MAP, border, value)

    colour = (*fill, *fill, *fill)[:3]
    if kind == "nearest":
        return move(pixels, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, colour)
    moved = move(pixels, _FLAGS[kind], cv2.BORDER_REPLICATE, colour)
    outside = move(np.zeros(pixels.shape[:2], np.uint8), cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, (1,))
    return _filled(moved, outside, colour)


def slide_rows(
    pixels: NDArray[Any], offsets: NDArray[np.float64], kind: WarpFilter, fill: Sequence[float]
) -> NDArray[Any]:
    """A shear or shift, in which each row is read from its own offset to the right. `kind` is not nearest.

    Unlike `warp` it has Pillow's bicubic, which is sharper than OpenCV's.
    """
    height, width, channels = pixels.shape
    offsets = offsets.clip(-width - 1, width + 1)
    whole = np.floor(offsets).astype(np.intp)
    part = (offsets - whole).astype(np.float32)
    rest = 1 - part
    if kind == "bicubic":
        taps = [-part * rest**2, rest * (1 + part * rest), part * (1 + part * rest), -rest * part**2]
    else:
        taps = [rest, part]
    margin = int(abs(whole).max()) + 2
    padded = cv2.copyMakeBorder(pixels, 0, 0, margin, margin, cv2.BORDER_REPLICATE).reshape(height, -1)
    windows = sliding_window_view(padded, (width + len(taps) - 1) * channels, 1)
    rows = windows[np.arange(height), (margin + whole + 1 - len(taps) // 2) * channels].astype(np.float32)
    shifted = sliding_window_view(rows, width * channels, 1)[:, ::channels]
    levels = np.einsum("ty,ytx->yx", taps, shifted).clip(0, 255).astype(np.uint8).reshape(pixels.shape)
    nearest = np.arange(width, dtype=np.int32) + np.floor(offsets + 0.5).astype(np.int32)[:, None]
    return _filled(levels, (nearest.view(np.uint32) >= width).view(np.uint8), (*fill, *fill, *fill)[:3])


def _filled(moved: NDArray[Any], outside: NDArray[Any], colour: Sequence[float]) -> NDArray[Any]:
    height, width = outside.shape
    backdrop = cv2.copyMakeBorder(moved[:1, :1], 0, height, 0, width, cv2.BORDER_CONSTANT, value=colour)
    return cv2.copyTo(backdrop[1:, 1:], outside, moved)
