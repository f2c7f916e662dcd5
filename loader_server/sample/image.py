"""An image with a crop, a resize, another crop and flips pending, so that only what survives them is computed."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_protocol.samples import Dtype
from loader_server.errors import BadSample, ServerError
from loader_server.sample.field import AsTensor, Colour, Field, Planes, Sides
from loader_server.sample.reader import (
    SHRINKS,
    TURNS,
    Decoded,
    DecodedOnce,
    ImageReader,
    Pixels,
    Region,
    shrunk,
)
from loader_server.sample.remap import SMALL_PIXELS, Remap, stretches
from loader_server.sample.resample import (
    REACH,
    Axis,
    Filter,
    resample,
    resample_aliased,
    resample_floats,
    resample_nearest,
)
from loader_server.sample.warp import Matrix, WarpFilter, warp

_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}
_ALWAYS_ALLOWED = 4096 * 4096
"""A `max_pixels` that is set low for small files does not forbid enlarging them to an ordinary size."""


class _Resize(NamedTuple):
    height: int
    width: int
    kind: Filter
    part: Region
    """What is wanted of the resized image."""
    flip_rows: bool = False
    flip_columns: bool = False
    """Flips come last, and cost nothing."""


@dataclass(slots=True)
class LazyImage(Field):
    reader: ImageReader
    region: Region
    resizing: _Resize | None = None
    dtype: Dtype = "uint8"
    """What the trainer gets. Unless it is uint8, the pixels are float32 or float64."""
    max_pixels: int = sys.maxsize

    @classmethod
    def of(cls, reader: ImageReader, dtype: Dtype = "uint8", max_pixels: int = sys.maxsize) -> Self:
        return cls(reader, (0, 0, reader.height, reader.width), None, dtype, max_pixels)

    @property
    def size(self) -> tuple[int, int]:
        return self.resizing.part[2:] if self.resizing else self.region[2:]

    @property
    def is_float(self) -> bool:
        return self.dtype != "uint8"

    @property
    def stretched(self) -> bool:
        """Whether a thin image has been enlarged, and has not yet been cut to a small size.

        Its geometry then waits until pixels are wanted, and it is not cached. That follows from sizes alone.
        """
        enlarged = self.resizing is not None and stretches(self.region[2:], self.resizing[:2])
        return (enlarged or isinstance(self.reader, _Remapped)) and math.prod(self.size) > SMALL_PIXELS

    def with_reader(self, reader: ImageReader) -> Self:
        """Another reader of the same pixels."""
        return type(self)(reader, self.region, self.resizing, self.dtype, self.max_pixels)

    def with_pixels(self, pixels: NDArray[Any], dtype: Dtype | None = None) -> Self:
        """OpenCV drops the axis of a lone channel, so that may be missing."""
        reader = Decoded(pixels if pixels.ndim == 3 else pixels[..., None])
        return self.of(reader, dtype or self.dtype, self.max_pixels)

    def computed(self) -> Self:
        return self if self.stretched else self.with_pixels(self.pixels())

    def for_many_reads(self) -> Self:
        """The same image, which decodes once however many regions are taken from it."""
        if self.resizing or isinstance(self.reader, _Remapped):
            return self.computed()
        return self if isinstance(self.reader, DecodedOnce) else self.with_reader(DecodedOnce(self.reader))

    def crop(self, region: Region) -> Self:
        if self.resizing and (self.resizing.flip_rows or self.resizing.flip_columns):
            return self.computed().crop(region)
        outer = self.resizing.part if self.resizing else self.region
        inner = (outer[0] + region[0], outer[1] + region[1], region[2], region[3])
        region, resizing = (
            (self.region, self.resizing._replace(part=inner)) if self.resizing else (inner, None)
        )
        return type(self)(self.reader, region, resizing, self.dtype, self.max_pixels)

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        size, stretched = self.size, self.stretched
        thin = not self.is_float and (stretched or stretches(size, (height, width)))
        if thin and kind == "bilinear" and height >= size[0] and width >= size[1]:
            antialias = True  # It makes no difference to an enlargement.
        aliased = not antialias and kind in ("bilinear", "bicubic")
        if aliased or self.is_float or not (thin or kind in REACH):
            self.check_size(height, width)
            if aliased or self.is_float:
                method = resample_aliased if aliased else resample_floats
                return self.with_pixels(method(self.pixels(), height, width, kind))
            return self.with_pixels(resample_nearest(self.pixels(), height, width))
        if kind not in REACH:
            return self._remapped(Remap(*size).resize(height, width))
        if (height, width) == size:
            return self
        start = self._remapped(Remap(*size)) if stretched else self.computed() if self.resizing else self
        resizing = _Resize(height, width, kind, (0, 0, height, width))
        return type(self)(start.reader, start.region, resizing, self.dtype, self.max_pixels)

    def flip(self, horizontal: bool) -> Self:
        if self.stretched:
            return self._remapped(Remap(*self.size).flip(horizontal))
        if not (resizing := self.resizing):
            return self.with_pixels(cv2.flip(self.pixels(), int(horizontal)))
        if horizontal:
            resizing = resizing._replace(flip_columns=not resizing.flip_columns)
        else:
            resizing = resizing._replace(flip_rows=not resizing.flip_rows)
        return type(self)(self.reader, self.region, resizing, self.dtype, self.max_pixels)

    def pad(self, sides: Sides, mode: str, fill: Colour = (0,)) -> Self:
        self._check_fill(fill)
        left, top, right, bottom = sides
        padded = top + self.size[0] + bottom, left + self.size[1] + right
        if self.stretched or (not self.is_float and stretches(self.size, padded)):
            return self._remapped(Remap(*self.size).pad(sides, mode), fill)
        self.check_size(*padded)
        border, colour = _BORDERS[mode], (fill * 3)[:3]
        return self.with_pixels(
            cv2.copyMakeBorder(self.pixels(), top, bottom, left, right, border, value=colour)
        )

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        self.check_size(height, width)
        self._check_fill(fill)
        return self.with_pixels(warp(self.pixels(), matrix, height, width, kind, fill))

    def _check_fill(self, fill: Colour) -> None:
        if min(fill) < 0 and not self.is_float:
            raise ServerError("is uint8 where `fill` is negative. Move that transform after Normalize.")

    def output(self) -> object:
        if not self.is_float:
            return Planes(self.pixels(planar=True))
        planes = self.pixels().transpose(2, 0, 1)
        return (
            AsTensor(planes, "bfloat16")
            if self.dtype == "bfloat16"
            else AsTensor(np.asarray(planes, self.dtype))
        )

    def check_size(self, height: int, width: int) -> None:
        if height * width > _ALWAYS_ALLOWED and height * width > self.max_pixels:
            raise BadSample(
                f"would have {width:,} x {height:,} pixels in its transforms, more than max_pixels "
                f"({self.max_pixels:,}). Crop it straight after the resize, or give Resize a max_size"
            )

    def pixels(self, planar: bool = False, columns_first: bool = False) -> Pixels:
        """Height x width x 1 or 3 channels. Never write to them: they may be a view of the cache.

        The arguments are `resample`'s, for a pending resize.
        """
        self.check_size(*self.size)
        reader, (top, left, rows, columns) = self.reader, self.region
        if self.resizing is None:
            return reader.read(self.region)
        height, width, kind, part, flip_rows, flip_columns = self.resizing
        shrink = 1
        if reader.scalable:  # Decode smaller as long as that leaves twice the output.
            shrink = max(
                s for s in SHRINKS if s == 1 or (rows >= 2 * s * height and columns >= 2 * s * width)
            )
        if shrink == 1 and part[2:] == (height, width):
            source = reader.read(self.region)
            axes = Axis(height, None, flip_rows), Axis(width, None, flip_columns)
        else:
            turn = TURNS[reader.orientation]
            y = _Extent(top, rows, reader.height, turn.flip_rows, shrink).plan(height, part[0], part[2], kind)
            x = _Extent(left, columns, reader.width, turn.flip_columns, shrink).plan(
                width, part[1], part[3], kind
            )
            source = reader.read((y[0], x[0], y[1], x[1]), shrink)
            axes = Axis(part[2], y[2:], flip_rows), Axis(part[3], x[2:], flip_columns)
        return resample(source, *axes, kind, planar, columns_first)

    def _remapped(self, remap: Remap, fill: Colour = (0,)) -> Self:
        return self.of(_Remapped(self, remap, fill), self.dtype, self.max_pixels)


class _Remapped(ImageReader):
    """An image after a `Remap`. Only the regions that are read are computed."""

    def __init__(self, image: LazyImage, remap: Remap, fill: Colour) -> None:
        self.height, self.width = remap.height, remap.width
        self._image, self._remap, self._fill = image, remap, fill

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        self._image.check_size(*region[2:])
        return self._remap.crop(region).apply(lambda part: self._image.crop(part).pixels(), self._fill)


class _Extent(NamedTuple):
    start: int
    length: int
    limit: int
    flipped: bool
    shrink: int

    def plan(self, resized: int, first: int, count: int, kind: Filter) -> tuple[int, int, float, float]:
        """For `count` pixels of the resized axis: the start and length to read, and their span within that."""
        limit = shrunk(self.limit, self.shrink)
        # Shrinking leaves a partial pixel at the stored image's end, which a flip brings to the start.
        start = self.start / self.shrink + (limit - self.limit / self.shrink if self.flipped else 0)
        end = start + self.length / self.shrink
        step = (end - start) / resized
        low, high = start + first * step, start + (first + count) * step
        reach = REACH[kind] * max(step, 1)
        begin, stop = math.floor(max(start, low - reach)), min(limit, math.ceil(min(end, high + reach)))
        return begin, stop - begin, low - begin, min(high - begin, stop - begin - 1e-9)
