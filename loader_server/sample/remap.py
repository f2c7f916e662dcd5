"""Crops, flips, padding and nearest resizes as maps from new positions to old, so that none is carried out
on more than the window that is finally wanted. That matters when a thin image has been enlarged."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loader_server.sample.field import Sides
from loader_server.sample.reader import Region

Positions = NDArray[np.int64]
Moves = tuple[Callable[[Positions], Positions], ...]
"""The latest first. Each gives a negative number for a position that is to be filled."""

SMALL_PIXELS = 1 << 20
"""Up to this size, it costs little to compute a whole image."""
_THIN = 16


def stretches(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether a resize makes a large, thin image out of a smaller one."""
    short, long = sorted(after)
    return long > _THIN * short and short * long > max(SMALL_PIXELS, before[0] * before[1])


class Remap(NamedTuple):
    height: int
    width: int
    rows: Moves = ()
    columns: Moves = ()

    def crop(self, window: Region) -> "Remap":
        top, left, height, width = window
        return self._then(height, width, partial(np.add, top), partial(np.add, left))

    def resize(self, height: int, width: int) -> "Remap":
        rows, columns = partial(_nearest, self.height, height), partial(_nearest, self.width, width)
        return self._then(height, width, rows, columns)

    def flip(self, horizontal: bool) -> "Remap":
        if horizontal:
            return self._replace(columns=(partial(np.subtract, self.width - 1), *self.columns))
        return self._replace(rows=(partial(np.subtract, self.height - 1), *self.rows))

    def pad(self, sides: Sides, mode: str) -> "Remap":
        left, top, right, bottom = sides
        rows, columns = partial(_unpad, top, self.height, mode), partial(_unpad, left, self.width, mode)
        return self._then(top + self.height + bottom, left + self.width + right, rows, columns)

    def apply(self, read: Callable[[Region], NDArray[Any]], fill: tuple[float, ...]) -> NDArray[Any]:
        """`read` gives a window of the original as height x width x channels."""
        rows, top, height = _trace(self.height, self.rows)
        columns, left, width = _trace(self.width, self.columns)
        source = read((top, left, height, width))
        result: NDArray[Any] = source[np.ix_(rows.clip(0), columns.clip(0))]
        result[rows < 0] = result[:, columns < 0] = np.resize(np.rint(fill), source.shape[2])
        return result

    def _then(self, height: int, width: int, rows: Any, columns: Any) -> "Remap":
        return Remap(height, width, (rows, *self.rows), (columns, *self.columns))


def _trace(length: int, moves: Moves) -> tuple[Positions, int, int]:
    """Where each position comes from, within the original's range that has the start and length given."""
    positions = np.arange(length, dtype=np.int64)
    for move in moves:
        positions = np.where(positions < 0, -1, move(positions))
    inside = positions[positions >= 0]
    first, last = (int(inside.min()), int(inside.max())) if len(inside) else (0, 0)
    return positions - first, first, last + 1 - first


def _nearest(length: int, resized: int, positions: Positions) -> Positions:
    return (2 * positions + 1) * length // (2 * resized)


def _unpad(before: int, length: int, mode: str, positions: Positions) -> Positions:
    positions = positions - before
    if mode == "constant":
        return np.where(positions < length, positions, -1)
    if mode == "edge" or length == 1:
        return positions.clip(0, length - 1)
    repeats_edge = mode == "symmetric"
    period = 2 * (length - 1 + repeats_edge)
    positions = positions % period
    return np.where(positions < length, positions, period - repeats_edge - positions)
