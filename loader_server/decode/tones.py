"""From deep values and transparency to 8-bit RGB, and whether the picture survives that."""

from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.errors import BadSample
from loader_server.sample.reader import Pixels

_OUTLIERS = 0.1
"""Per cent at either end: dead and hot pixels say nothing about the contrast."""
_VISIBLE = 16
"""Levels of 255. Less than this is taken for one colour."""


class Unsettled(BadSample):
    """A sound file that cannot be served until a key of its dataset says how."""


class Span(NamedTuple):
    """The least and the greatest value."""

    low: float
    high: float
    whole: bool

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.low, other.low), max(self.high, other.high), self.whole and other.whole)

    def as_range(self) -> list[float]:
        """A sensor's whole range if the values fill a good part of one, and else just these values."""
        if not self.whole:
            margin = (self.high - self.low or 1) / 1000
            low, high = float(f"{self.low:.7g}"), float(f"{self.high + margin:.7g}")
            return [0, 1] if low >= 0 and 0.5 < self.high <= 1 else [low, high]
        low, high = int(self.low), int(self.high)
        top = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if high < 2**bits), high)
        return [0, top] if 0 <= low <= top / 8 else [low, max(high, low + 1)]


class NeedsRange(Unsettled):
    def __init__(self, values: NDArray[Any], problem: str) -> None:
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        self.span = Span(low, high, values.dtype.kind != "f")
        super().__init__(
            f"holds {values.dtype.name} values from {low:g} to {high:g}, {problem}. Say which values become 0 and "
            f"255, beside the dataset's `source:`, such as `range: {self.span.as_range()}`"
        )


class LowContrast(NeedsRange):
    """Either the range is narrower than the file's depth, or this is just a dark frame."""


class NeedsBackground(Unsettled):
    def __init__(self, level: float) -> None:
        self.background = 255 if level < 128 else 0
        super().__init__(
            "is drawn in its alpha channel alone, and would arrive as one flat colour. Say what shows through "
            f"it, beside the dataset's `source:`, such as `background: {self.background}`"
        )


def full_scale(values: NDArray[Any]) -> int:
    return 1 if values.dtype.kind == "f" else 65535


def to_8_bits(values: NDArray[Any], limits: tuple[float, float] | None = None) -> Pixels:
    """Without limits, integers give their high byte, as deep colour does in Pillow, and floats span 0 to 1."""
    if limits:
        exact = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
        scaled = (exact.clip(*limits) - limits[0]) * (255 / (limits[1] - limits[0]))
        return cast(Pixels, np.rint(np.nan_to_num(scaled, copy=False)).astype(np.uint8))
    top = full_scale(values)
    if not (values.min() >= 0 and values.max() <= top):
        odd = " or not a number" if np.isnan(values).any() else ""
        raise NeedsRange(values, f"some of them outside 0 to {top}{odd}")
    return cast(Pixels, (np.rint(values * 255) if top == 1 else values >> 8).astype(np.uint8))


def check_contrast(values: NDArray[Any]) -> None:
    """Refuses values that fit into a quarter of their type's range from zero, or into an eighth anywhere."""
    top = full_scale(values)
    low, high = np.percentile(_grid(values, 128), (_OUTLIERS, 100 - _OUTLIERS))
    if low == high:
        low, high = float(values.min()), float(values.max())
    if (high < top / 4 or high - low < top / 8) if low < high else 0 < high < top / 16:
        raise LowContrast(values, f"and would arrive black or flat, since 0 to {top} is scaled to 8 bits")


def is_dull(pixels: Pixels) -> bool:
    """Whether the deep values behind these 8-bit ones may fail `check_contrast`."""
    low, high = np.percentile(_grid(pixels, 128), (_OUTLIERS, 100 - _OUTLIERS))
    return bool(high - low <= 65)


def is_faint(pixels: Pixels) -> bool:
    return bool(np.ptp(pixels) <= _VISIBLE)


def flattened(pixels: Pixels, alpha: Pixels, background: tuple[int, ...] | None) -> Pixels:
    """Without a background, alpha is dropped, unless the picture would go with it."""
    if background is not None:
        weight = alpha[..., None].astype(np.uint16)
        mixed = pixels * weight + np.array(background, np.uint16) * (255 - weight)
        return cast(Pixels, ((mixed + 127) // 255).astype(np.uint8))
    row = _grid(pixels[len(pixels) // 2 :][:1], 8).tobytes()[1::3]  # For most files, a few pixels settle it.
    if max(row) - min(row) < _VISIBLE and np.ptp(alpha) >= _VISIBLE and _is_one_colour(pixels):
        raise NeedsBackground(float(pixels[0, 0].mean()))
    return pixels


def _is_one_colour(pixels: Pixels) -> bool:
    return all(np.ptp(plane) < _VISIBLE for plane in cv2.split(pixels))


def _grid(values: NDArray[Any], count: int) -> NDArray[Any]:
    return values[:: max(1, values.shape[0] // count), :: max(1, values.shape[1] // count)]
