"""Affine and perspective maps, and moving pixels by them as Pillow does.

A matrix is 2 x 3, or 3 x 3 for a perspective, and takes old (x, y, 1) to new. The first pixel covers 0 to 1.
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
_WEIGHT_BITS = 7
"""The most with which a bicubic sum, overshoot included, fits 16 bits. It is then under 2 levels off."""
_OVERSHOOT = 64
"""Levels by which such a sum may fall below black."""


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


def points_moved(points: NDArray[np.float64], matrix: Matrix) -> NDArray[np.float64]:
    """The last axis holds x and y."""
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    return moved if len(matrix) == 2 else moved[..., :2] / moved[..., 2:]


def corners_moved(boxes: NDArray[np.float64], matrix: Matrix) -> NDArray[np.float64]:
    """The upright boxes around the moved corners of boxes given as (left, top, right, bottom)."""
    corners = points_moved(boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]], matrix)
    return np.hstack([corners.min(1), corners.max(1)])


def mirrors(matrix: Matrix) -> bool:
    return bool(np.linalg.det(matrix[:, : len(matrix)]) < 0)


def warp(
    pixels: NDArray[Any], matrix: Matrix, height: int, width: int, kind: WarpFilter, fill: Sequence[float]
) -> NDArray[Any]:
    """A pixel whose centre comes from outside is `fill`. The others never blend with it."""
    if len(matrix) == 2:
        method: Any = cv2.warpAffine
        back: NDArray[Any] = cv2.invertAffineTransform(matrix)
        can_slide = kind == "bicubic" and pixels.dtype == np.uint8 and pixels.shape[:2] == (height, width)
        if can_slide and (along := offsets_along_axis(back.ravel().tolist(), height, width)):
            return slide(pixels, *along, kind, fill)
        back[:, 2] += (back[:, 0] + back[:, 1] - 1) / 2 + _TIE  # OpenCV counts from the first pixel's centre.
    else:
        method, back = cv2.warpPerspective, np.linalg.inv(matrix)
        back[:, 2] += (back[:, 0] + back[:, 1]) / 2
        back[:2] += back[2] * (_TIE - 0.5)

    def move(source: NDArray[Any], flag: int, border: int, value: Sequence[float]) -> Any:
        return method(source, back, (width, height), None, flag | cv2.WARP_INVERSE_MAP, border, value)

    colour = (*fill, *fill, *fill)[:3]
    if kind == "nearest":
        return np.asarray(move(pixels, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, colour))
    moved = move(pixels, _FLAGS[kind], cv2.BORDER_REPLICATE, colour)
    outside = move(np.zeros(pixels.shape[:2], np.uint8), cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, (1,))
    return _filled(moved, outside, colour)


def offsets_along_axis(
    back: Sequence[float], height: int, width: int
) -> tuple[NDArray[np.float64], bool] | None:
    """`slide`'s arguments, if these six numbers of an inverse matrix only shear or shift along one axis."""
    a, b, c, d, e, f = back
    across = d == f == 0
    if not (a == e == 1 and (across or b == c == 0)):
        return None
    slope, shift, count = (b, c, height) if across else (d, f, width)
    return slope * (np.arange(count) + 0.5) + shift, across


def slide(
    pixels: NDArray[Any], offsets: NDArray[np.float64], across: bool, kind: WarpFilter, fill: Sequence[float]
) -> NDArray[Any]:
    """Read each row from its own offset to the right or, unless `across`, each column from one downwards.

    It takes uint8, and `kind` is not nearest. Its bicubic is Pillow's, which is sharper than OpenCV's.
    """
    if not across:
        return cv2.transpose(slide(np.atleast_3d(cv2.transpose(pixels)), offsets, True, kind, fill))
    height, width, channels = pixels.shape
    offsets = offsets.clip(-width - 1, width + 1)
    whole = np.floor(offsets).astype(np.intp)
    weights = _weights(offsets - whole, kind)
    margin, length = int(abs(whole).max()) + 2, width * channels
    padded = cv2.copyMakeBorder(pixels, 0, 0, margin, margin, cv2.BORDER_REPLICATE).reshape(height, -1)
    windows = sliding_window_view(padded, length + (len(weights) - 1) * channels, 1)
    rows = windows[np.arange(height), (margin + whole + 1 - len(weights) // 2) * channels]
    shifted = sliding_window_view(rows.astype(np.uint16), length, 1)[:, ::channels]
    sums = np.einsum("ty,ytx->yx", weights, shifted)
    sums += _OVERSHOOT << _WEIGHT_BITS
    sums >>= _WEIGHT_BITS
    sums -= _OVERSHOOT
    levels = sums.view(np.int16).clip(0, 255).astype(np.uint8)
    nearest = np.arange(width, dtype=np.int32) + np.floor(offsets + 0.5).astype(np.int32)[:, None]
    outside = (nearest.view(np.uint32) >= width).view(np.uint8)
    return _filled(levels.reshape(pixels.shape), outside, (*fill, *fill, *fill)[:3])


def _weights(part: NDArray[np.float64], kind: WarpFilter) -> NDArray[np.uint16]:
    """A row for each tap. They keep their sum as they are rounded, and negative ones wrap around."""
    rest = 1 - part
    if kind == "bicubic":
        taps = [-part * rest**2, rest * (1 + part * rest), part * (1 + part * rest), -rest * part**2]
    else:
        taps = [rest, part]
    exact = np.array(taps) * (1 << _WEIGHT_BITS)
    whole = np.floor(exact)
    fractions = exact - whole
    whole += (-fractions).argsort(0).argsort(0) < np.rint(fractions.sum(0))
    return np.asarray(whole.astype(np.int16).view(np.uint16))


def _filled(moved: NDArray[Any], outside: NDArray[Any], colour: Sequence[float]) -> NDArray[Any]:
    height, width = outside.shape
    backdrop = cv2.copyMakeBorder(moved[:1, :1], 0, height, 0, width, cv2.BORDER_CONSTANT, value=colour)
    return cv2.copyTo(backdrop[1:, 1:], outside, moved)
