"""Points that belong to no box, as torchvision's `KeyPoints` holds them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, Colour, Sides
from loader_server.sample.reader import Region
from loader_server.sample.resample import Filter
from loader_server.sample.warp import Matrix, WarpFilter, points_moved


@dataclass(frozen=True)
class Points(Annotation):
    """They move as in torchvision. With no visibility or names, none is dropped, clipped or swapped."""

    places: NDArray[np.float64]
    """The last axis holds x and y."""
    height: int
    width: int

    def crop(self, region: Region) -> Self:
        top, left, height, width = region
        return type(self)(self.places - (left, top), height, width)

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        return type(self)(self.places * (width / self.width, height / self.height), height, width)

    def flip(self, horizontal: bool) -> Self:
        axis, last = (0, self.width - 1) if horizontal else (1, self.height - 1)
        places = self.places.copy()
        places[..., axis] = last - places[..., axis]
        return type(self)(places, self.height, self.width)

    def pad(self, sides: Sides, mode: str, fill: Colour = (0,)) -> Self:
        left, top, right, bottom = sides
        return self.crop((-top, -left, top + self.height + bottom, left + self.width + right))

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        return type(self)(points_moved(self.places, matrix), height, width)

    def output(self) -> Self:
        """The source gives them the type that its Dataset used."""
        return self

    def to_torchvision(self) -> Any:
        from torchvision import tv_tensors

        return tv_tensors.KeyPoints(self.places.astype(np.float32), canvas_size=(self.height, self.width))

    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        if getattr(transformed, "canvas_size", None) is None or transformed.shape != self.places.shape:
            raise ServerError(
                f"needs its tv_tensors.KeyPoints back from each transform, with the shape {self.places.shape}. "
                "Apply that transform in the Dataset or, if it moves no pixel, set image_only: true."
            )
        return type(self)(np.asarray(transformed).astype(np.float64), height, width)
