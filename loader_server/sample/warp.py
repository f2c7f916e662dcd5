"""Affine and perspective maps, and moving pixels by them as Pillow does.

A matrix is 2 x 3, or 3 x 3 for a perspective, and takes old (x, y, 1) to new. The first pixel covers 0 to 1.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
WarpFilter = Literal["nearest", "bilinear", "bicubic"]

_FLAGS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_TIE = 2e-4
"""A point on the line between two pixels belongs to the second. OpenCV alone would pick the even one."""
_TRUNCATE = -0.499
"""Added before OpenCV rounds, since Pillow rounds down."""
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

    def move(
        source: NDArray[Any], size: tuple[int, int], flag: int, border: int, value: Sequence[float]
    ) -> Any:
        return method(source, back, size, None, flag | cv2.WARP_INVERSE_MAP, border, value)

    colour = (*fill, *fill, *fill)[:3]
    if kind == "nearest":
        return np.asarray(move(pixels, (width, height), cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, colour))
    inside = move(
        np.ones(pixels.shape[:2], np.uint8), (width, height), cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, (0,)
    )
    left, top, columns, rows = cv2.boundingRect(inside)  # Only this much is worth the filter's time.
    columns, rows = max(1, columns), max(1, rows)
    back[:, 2] += back[:, 0] * left + back[:, 1] * top
    part = np.s_[top : top + rows, left : left + columns]
    canvas = _canvas(pixels, height, width, colour)
    cv2.copyTo(
        move(pixels, (columns, rows), _FLAGS[kind], cv2.BORDER_REPLICATE, colour), inside[part], canvas[part]
    )
    return canvas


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
    colour = (*fill, *fill, *fill)[:3]
    if offsets[0] == offsets[-1]:
        return _shifted(pixels, float(offsets[0]), across, kind, colour)
    if not across:
        return cv2.transpose(slide(np.atleast_3d(cv2.transpose(pixels)), offsets, True, kind, fill))
    height, width, channels = pixels.shape
    offsets = np.minimum(np.maximum(offsets, -width - 1), width + 1)
    whole = np.floor(offsets).astype(np.intp)
    weights, length = _rounded(_taps(offsets - whole, kind)), width * channels
    margin, reach = int(abs(whole).max()) + 2, len(weights) // 2
    padded = cv2.copyMakeBorder(pixels, 0, 0, margin, margin, cv2.BORDER_CONSTANT)
    for outer, edge in (margin - 2, 0), (margin - 1, 0), (margin + width, -1), (margin + width + 1, -1):
        padded.reshape(height, -1, channels)[:, outer] = pixels[:, edge]
    windows = _windows(padded.reshape(height, -1), length + (len(weights) - 1) * channels, channels)
    rows = windows[np.arange(height), margin + whole + 1 - reach].astype(np.uint16)
    sums = np.einsum("ty,ytx->yx", weights, _windows(rows, length, channels))
    sums += _OVERSHOOT << _WEIGHT_BITS
    sums >>= _WEIGHT_BITS
    levels = cv2.subtract(sums.view(np.int16), _OVERSHOOT, dtype=cv2.CV_8U)  # type: ignore[call-overload]
    nearest = np.arange(width, dtype=np.int32) + np.floor(offsets + 0.5).astype(np.int32)[:, None]
    inside = (nearest.view(np.uint32) < width).view(np.uint8)
    return cv2.copyTo(levels.reshape(pixels.shape), inside, _canvas(pixels, height, width, colour))


def _shifted(
    pixels: NDArray[Any], offset: float, across: bool, kind: WarpFilter, colour: Sequence[float]
) -> NDArray[Any]:
    """With one offset for all, that is a filter, and only the part that stays in sight needs it."""
    length, nearest = pixels.shape[across], math.floor(offset + 0.5)
    before, after = min(max(-nearest, 0), length), min(max(nearest, 0), length)
    if before + after == length:
        return _canvas(pixels, pixels.shape[0], pixels.shape[1], colour)
    taps = _taps(np.array([offset % 1]), kind).astype(np.float32)
    anchor = len(taps) // 2 - 1 + nearest - math.floor(offset)
    start, stop = max(0, after - 2), min(length, length - before + 2)
    part, kernel = (pixels[:, start:stop], taps.T) if across else (pixels[start:stop], taps)
    smooth = cv2.filter2D(
        part, -1, kernel, None, (anchor, 0) if across else (0, anchor), _TRUNCATE, cv2.BORDER_REPLICATE
    )
    seen = np.s_[after - start : length - before - start]
    kept = smooth[:, seen] if across else smooth[seen]
    top, bottom, left, right = (0, 0, before, after) if across else (before, after, 0, 0)
    return cv2.copyMakeBorder(kept, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour)


def _windows(rows: NDArray[Any], length: int, step: int) -> NDArray[Any]:
    """Every `step`th window of each row. NumPy's own function for this takes longer than a pass over them."""
    shape = len(rows), (rows.shape[1] - length) // step + 1, length
    return np.ndarray(shape, rows.dtype, rows, 0, (rows.strides[0], step * rows.itemsize, rows.itemsize))


def _taps(part: NDArray[np.float64], kind: WarpFilter) -> NDArray[np.float64]:
    """The weights for points that lie these parts of a pixel past one, with a row for each neighbour."""
    rest = 1 - part
    if kind == "bilinear":
        return np.array([rest, part])
    first, last = part * rest * rest, part * part * rest
    return np.array([-first, rest + first, part + last, -last])


def _rounded(taps: NDArray[np.float64]) -> NDArray[np.uint16]:
    """In fixed point. They keep their sum, and negative ones wrap around."""
    exact = taps * (1 << _WEIGHT_BITS)
    whole = np.floor(exact)
    fractions = exact - whole
    whole += (-fractions).argsort(0).argsort(0) < np.rint(fractions.sum(0))
    return np.asarray(whole.astype(np.int16).view(np.uint16))


def _canvas(like: NDArray[Any], height: int, width: int, colour: Sequence[float]) -> NDArray[Any]:
    """Filled with the colour. NumPy is slow to broadcast three numbers, so whole rows are."""
    row = cv2.copyMakeBorder(like[:1, :1], 0, 0, 0, width, cv2.BORDER_CONSTANT, value=colour)[:, 1:]
    return row.repeat(height, 0)
