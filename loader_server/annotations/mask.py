"""Masks, whose values are never blended."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import Window
from loader_server.errors import ServerError
from loader_server.transforms.annotations import Annotations, Sides
from loader_server.transforms.warp import Matrix, warp

Planes = NDArray[Any]


@dataclass(frozen=True)
class Mask(Annotations):
    values: Planes
    """Height x width, or a stack of such. uint8, or int32 for numbers that need it."""
    fill: int = 0

    def crop(self, window: Window) -> Self:
        top, left, height, width = window
        return replace(self, values=self.values[..., top : top + height, left : left + width])

    def resize(self, height: int, width: int) -> Self:
        rows, columns = self.values.shape[-2:]
        picked = self.values[..., _nearest(rows, height), :]
        if picked.ndim == 2:  # NumPy picks whole rows much faster than single values.
            return replace(self, values=cv2.transpose(cv2.transpose(picked)[_nearest(columns, width)]))
        return replace(self, values=picked.take(_nearest(columns, width), -1))

    def flip(self, horizontal: bool) -> Self:
        if horizontal and self.values.ndim == 2:  # NumPy is slow to copy bytes backwards.
            return replace(self, values=cv2.flip(self.values, 1))
        return replace(self, values=np.flip(self.values, -1 if horizontal else -2))

    def pad(self, sides: Sides, mode: Any) -> Self:
        left, top, right, bottom = sides
        widths = [(0, 0), (top, bottom), (left, right)][-self.values.ndim :]
        options: Any = {"constant_values": self.fill} if mode == "constant" else {}
        return replace(self, values=np.pad(self.values, widths, mode, **options))

    def warp(self, matrix: Matrix, height: int, width: int) -> Self:
        planes = self.values.reshape(-1, *self.values.shape[-2:])
        if planes.dtype != np.uint8:  # OpenCV warps no int32.
            planes = planes.astype(np.float32)
        moved = [warp(plane, matrix, height, width, "nearest", (self.fill,)) for plane in planes]
        shape = (*self.values.shape[:-2], height, width)
        return replace(self, values=np.array(moved, self.values.dtype).reshape(shape))

    def to_torchvision(self) -> Any:
        from torchvision import tv_tensors

        return tv_tensors.Mask(self.values.copy())

    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        values = np.asarray(transformed)
        if self.values.ndim == 2 and values.shape[:-2] == (1,):
            values = values[0]
        if values.ndim != self.values.ndim or values.shape[-2:] != (height, width):
            raise ServerError(
                f"is {width} x {height} after a transform that left its mask with the shape {values.shape}."
            )
        whole = values.astype(np.int32)
        if not np.array_equal(whole, values):
            raise ServerError("has fractions in its mask after a transform. Resample masks with nearest.")
        return replace(self, values=narrowest(whole, self.fill))


def narrowest(values: Planes, fill: int) -> Planes:
    fits = values.min(initial=fill) >= 0 and values.max(initial=fill) <= 255
    return values.astype(np.uint8 if fits else np.int32)


@functools.lru_cache(maxsize=1024)
def _nearest(length: int, resized: int) -> NDArray[np.intp]:
    """The pixel under each new pixel's centre. Summed step by step, as Pillow does, so that ties agree."""
    steps = np.full(resized, length / resized)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)
