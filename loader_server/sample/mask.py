"""Masks, whose values are never blended."""

from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, AsTensor, Colour, Sides
from loader_server.sample.reader import Region, cut
from loader_server.sample.remap import SMALL_PIXELS, Remap, stretches
from loader_server.sample.resample import Filter, nearest, resample_nearest
from loader_server.sample.warp import Matrix, WarpFilter, warp

Labels = NDArray[Any]


@dataclass(frozen=True)
class Mask(Annotation):
    planes: Labels
    """Height x width, or a stack of such. uint8, or int32 for numbers that need it."""
    fill: int = 0
    pending: Remap | None = None
    """What has yet to be done to `planes`. It waits while the result would be large and thin."""

    @property
    def values(self) -> Labels:
        if not self.pending:
            return self.planes
        stack = np.moveaxis(self.planes.reshape(-1, *self.planes.shape[-2:]), 0, -1)
        moved = self.pending.apply(lambda window: cut(stack, window), (self.fill,))
        return np.ascontiguousarray(np.moveaxis(moved, -1, 0)).reshape(
            *self.planes.shape[:-2], *moved.shape[:2]
        )

    def _after(self, remap: Remap) -> Self:
        waiting = replace(self, pending=remap)
        return waiting if remap.height * remap.width > SMALL_PIXELS else waiting._holding(waiting.values)

    def _holding(self, values: Labels) -> Self:
        return type(self)(values, self.fill)

    def crop(self, window: Region) -> Self:
        if self.pending:
            return self._after(self.pending.crop(window))
        top, left, height, width = window
        return self._holding(self.values[..., top : top + height, left : left + width])

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        rows, columns = self.planes.shape[-2:]
        if self.pending or stretches((rows, columns), (height, width)):
            return self._after((self.pending or Remap(rows, columns)).resize(height, width))
        if self.planes.ndim == 2:
            return self._holding(resample_nearest(self.values, height, width))
        return self._holding(self.values[:, nearest(rows, height)].take(nearest(columns, width), -1))

    def flip(self, horizontal: bool) -> Self:
        if self.pending:
            return self._after(self.pending.flip(horizontal))
        if horizontal and self.planes.ndim == 2:  # NumPy is slow to copy bytes backwards.
            return self._holding(cv2.flip(self.values, 1))
        return self._holding(np.flip(self.values, -1 if horizontal else -2))

    def pad(self, sides: Sides, mode: Any, fill: Colour = (0,)) -> Self:
        left, top, right, bottom = sides
        rows, columns = self.planes.shape[-2:]
        if self.pending or stretches((rows, columns), (top + rows + bottom, left + columns + right)):
            return self._after((self.pending or Remap(rows, columns)).pad(sides, mode))
        widths = [(0, 0), (top, bottom), (left, right)][-self.planes.ndim :]
        options: Any = {"constant_values": self.fill} if mode == "constant" else {}
        return self._holding(np.pad(self.values, widths, mode, **options))

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        planes = self.values
        planes = planes.reshape(-1, *planes.shape[-2:])
        if planes.dtype != np.uint8:  # OpenCV warps no int32.
            planes = planes.astype(np.float32)
        moved = [warp(plane, matrix, height, width, "nearest", (self.fill,)) for plane in planes]
        shape = (*self.planes.shape[:-2], height, width)
        return self._holding(np.array(moved, self.planes.dtype).reshape(shape))

    def output(self) -> object:
        return AsTensor(self.values, "int64")

    def to_torchvision(self) -> Any:
        from torchvision import tv_tensors

        return tv_tensors.Mask(self.values.copy())

    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        values = np.asarray(transformed)
        if self.planes.ndim == 2 and values.shape[:-2] == (1,):
            values = values[0]
        if values.ndim != self.planes.ndim or values.shape[-2:] != (height, width):
            raise ServerError(
                f"is {width} x {height} after a transform that left its mask with the shape {values.shape}."
            )
        whole = values.astype(np.int32)
        if not np.array_equal(whole, values):
            raise ServerError("has fractions in its mask after a transform. Resample masks with nearest.")
        return self._holding(narrowest(whole, self.fill))


def narrowest(values: Labels, fill: int) -> Labels:
    fits = values.min(initial=fill) >= 0 and values.max(initial=fill) <= 255
    return values.astype(np.uint8 if fits else np.int32)
