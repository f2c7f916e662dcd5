"""One sample on its way through the steps."""

from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import Decoded, Pixels, Window
from loader_server.errors import ServerError
from loader_server.transforms.annotations import Annotations, Sides
from loader_server.transforms.floats import Floats, resample_floats
from loader_server.transforms.picture import Picture
from loader_server.transforms.resample import Filter, resample_aliased
from loader_server.transforms.warp import Matrix, WarpFilter, warp

_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}


@dataclass(slots=True)
class Scene:
    """Geometry goes through these methods, which move the image and its annotations alike."""

    picture: Picture
    annotations: Annotations | None = None
    result: object = None
    """None while the image is uint8, and `Floats` once it is floats. Anything else is what a foreign step
    returned that is no image, and is sent in the image's place."""

    @property
    def is_image(self) -> bool:
        return self.result is None or isinstance(self.result, Floats)

    @property
    def size(self) -> tuple[int, int]:
        return self.picture.size

    def pixels(self) -> Pixels:
        """Height x width x 1 or 3 channels. Never write to them: they may be a view of the cache."""
        return self.picture.pixels()

    def show(self, pixels: NDArray[Any]) -> None:
        """Replace the image. OpenCV drops the axis of a lone channel, so that may be missing."""
        self.picture = Picture.of(Decoded(pixels if pixels.ndim == 3 else pixels[..., None]))

    def crop(self, window: Window) -> None:
        self.picture = self.picture.crop(window)
        if self.annotations:
            self.annotations = self.annotations.crop(window)

    def resize(self, height: int, width: int, kind: Filter, antialias: bool = True) -> None:
        if not antialias and kind in ("bilinear", "bicubic"):
            self.show(resample_aliased(self.pixels(), height, width, kind))
        elif self.result is None:
            self.picture = self.picture.resize(height, width, kind)
        else:
            self.show(resample_floats(self.pixels(), height, width, kind))
        if self.annotations:
            self.annotations = self.annotations.resize(height, width)

    def flip(self, horizontal: bool) -> None:
        self.show(cv2.flip(self.pixels(), int(horizontal)))
        if self.annotations:
            self.annotations = self.annotations.flip(horizontal)

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter, fill: tuple[float, ...]
    ) -> None:
        self.show(warp(self.pixels(), matrix, height, width, kind, fill))
        if self.annotations:
            self.annotations = self.annotations.warp(matrix, height, width)

    def pad(self, sides: Sides, fill: tuple[float, ...] = (0,), mode: str = "constant") -> None:
        """A negative side crops."""
        if min(sides) < 0:
            left, top, right, bottom = (max(0, -side) for side in sides)
            height, width = self.size
            if height <= top + bottom or width <= left + right:
                raise ServerError(f"is {width} x {height}, and negative padding leaves nothing of it.")
            self.crop((top, left, height - top - bottom, width - left - right))
            sides = cast(Sides, tuple(np.maximum(sides, 0).tolist()))
        if not any(sides):
            return
        left, top, right, bottom = sides
        self.show(
            cv2.copyMakeBorder(self.pixels(), top, bottom, left, right, _BORDERS[mode], value=(fill * 3)[:3])
        )
        if self.annotations:
            self.annotations = self.annotations.pad(sides, mode)
