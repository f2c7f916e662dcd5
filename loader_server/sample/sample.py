"""One sample on its way through the transforms."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.errors import BadSample, ServerError
from loader_server.sample.field import Field, Sides
from loader_server.sample.floats import Floats, resample_floats
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, ImageReader, Pixels, Region
from loader_server.sample.remap import SMALL_PIXELS, Remap, stretches
from loader_server.sample.resample import REACH, Filter, resample_aliased
from loader_server.sample.warp import Matrix, WarpFilter, warp

_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}
_ALWAYS_ALLOWED = 4096 * 4096
"""A `max_pixels` that is set low for small files does not forbid enlarging them to an ordinary size."""


@dataclass(slots=True)
class Sample:
    """Geometry goes through these methods, which move the image and its annotations alike."""

    picture: LazyImage
    annotations: Field | None = None
    result: object = None
    """None while the image is uint8, and `Floats` once it is floats. Anything else is what a external transform
    returned that is no image, and is sent in the image's place."""
    max_pixels: int = sys.maxsize

    @property
    def is_image(self) -> bool:
        return self.result is None or isinstance(self.result, Floats)

    @property
    def size(self) -> tuple[int, int]:
        return self.picture.size

    @property
    def stretched(self) -> bool:
        """Whether a thin image has been enlarged, and has not yet been cut to a small size.

        Its geometry then waits until pixels are wanted, and it is not cached. That follows from sizes alone.
        """
        image_reader, window, resizing = self.picture
        if resizing and stretches(window[2:], resizing[:2]):
            return self.size[0] * self.size[1] > SMALL_PIXELS
        return isinstance(image_reader, Deferred) and self.size[0] * self.size[1] > SMALL_PIXELS

    def check_size(self, height: int, width: int) -> None:
        if height * width > max(self.max_pixels, _ALWAYS_ALLOWED):
            raise BadSample(
                f"would have {width:,} x {height:,} pixels in its transforms, more than max_pixels "
                f"({self.max_pixels:,}). Crop it straight after the resize, or give Resize a max_size"
            )

    def pixels(self) -> Pixels:
        """Height x width x 1 or 3 channels. Never write to them: they may be a view of the cache."""
        self.check_size(*self.size)
        return self.picture.pixels()

    def show(self, pixels: NDArray[Any]) -> None:
        """Replace the image. OpenCV drops the axis of a lone channel, so that may be missing."""
        self.picture = LazyImage.of(Decoded(pixels if pixels.ndim == 3 else pixels[..., None]))

    def crop(self, window: Region) -> None:
        self.picture = self.picture.crop(window)
        if self.annotations:
            self.annotations = self.annotations.crop(window)

    def resize(self, height: int, width: int, kind: Filter, antialias: bool = True) -> None:
        defer = self.result is None and (self.stretched or stretches(self.size, (height, width)))
        if defer and kind == "bilinear" and height >= self.size[0] and width >= self.size[1]:
            antialias = True  # It makes no difference to an enlargement.
        if not antialias and kind in ("bilinear", "bicubic"):
            self.check_size(height, width)
            self.show(resample_aliased(self.pixels(), height, width, kind))
        elif self.result is not None:
            self.check_size(height, width)
            self.show(resample_floats(self.pixels(), height, width, kind))
        elif kind in REACH:
            if self.stretched:
                self._defer(Remap(*self.size))
            self.picture = self.picture.resize(height, width, kind)
        elif defer:
            self._defer(Remap(*self.size).resize(height, width))
        else:
            self.check_size(height, width)
            self.picture = self.picture.resize(height, width, kind)
        if self.annotations:
            self.annotations = self.annotations.resize(height, width)

    def flip(self, horizontal: bool) -> None:
        if self.stretched:
            self._defer(Remap(*self.size).flip(horizontal))
        else:
            self.show(cv2.flip(self.pixels(), int(horizontal)))
        if self.annotations:
            self.annotations = self.annotations.flip(horizontal)

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter, fill: tuple[float, ...]
    ) -> None:
        self.check_size(height, width)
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
        padded = top + self.size[0] + bottom, left + self.size[1] + right
        if self.stretched or (self.result is None and stretches(self.size, padded)):
            self._defer(Remap(*self.size).pad(sides, mode), fill)
        else:
            self.check_size(*padded)
            colour = (fill * 3)[:3]
            self.show(
                cv2.copyMakeBorder(self.pixels(), top, bottom, left, right, _BORDERS[mode], value=colour)
            )
        if self.annotations:
            self.annotations = self.annotations.pad(sides, mode)

    def _defer(self, remap: Remap, fill: tuple[float, ...] = (0,)) -> None:
        self.picture = LazyImage.of(Deferred(self.picture, remap, fill, self.check_size))


class Deferred(ImageReader):
    """A picture after a `Remap`. Only the windows that are read are computed."""

    def __init__(
        self,
        picture: LazyImage,
        remap: Remap,
        fill: tuple[float, ...],
        check_size: Callable[[int, int], None],
    ) -> None:
        self.height, self.width = remap.height, remap.width
        self._picture, self._remap, self._fill, self._check_size = picture, remap, fill, check_size

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        self._check_size(*window[2:])
        return self._remap.crop(window).apply(self._read_original, self._fill)

    def _read_original(self, window: Region) -> Pixels:
        self._check_size(*window[2:])
        return self._picture.crop(window).pixels()
