"""An image with a crop, a resize and another crop pending, so that only what survives them is computed."""

import math
from typing import NamedTuple

from loader_server.sample.reader import SHRINKS, TURNS, Decoded, ImageReader, Pixels, Region, shrunk
from loader_server.sample.resample import REACH, Filter, resample


class _Resize(NamedTuple):
    height: int
    width: int
    kind: Filter
    part: Region
    """What is wanted of the resized image."""


class LazyImage(NamedTuple):
    image_reader: ImageReader
    window: Region
    resizing: _Resize | None = None

    @classmethod
    def of(cls, image_reader: ImageReader) -> "LazyImage":
        return cls(image_reader, (0, 0, image_reader.height, image_reader.width))

    @property
    def size(self) -> tuple[int, int]:
        return self.resizing.part[2:] if self.resizing else self.window[2:]

    def crop(self, window: Region) -> "LazyImage":
        outer = self.resizing.part if self.resizing else self.window
        inner = (outer[0] + window[0], outer[1] + window[1], window[2], window[3])
        if self.resizing:
            return LazyImage(self.image_reader, self.window, self.resizing._replace(part=inner))
        return LazyImage(self.image_reader, inner)

    def resize(self, height: int, width: int, kind: Filter) -> "LazyImage":
        if (height, width) == self.size:
            return self
        if kind not in REACH:
            return LazyImage.of(Decoded(resample(self.pixels(), height, width, kind)))
        start = LazyImage.of(Decoded(self.pixels())) if self.resizing else self
        return LazyImage(
            start.image_reader, start.window, _Resize(height, width, kind, (0, 0, height, width))
        )

    def pixels(self) -> Pixels:
        image_reader, (top, left, rows, columns), resizing = self
        if resizing is None:
            return image_reader.read(self.window)
        height, width, kind, part = resizing
        shrink = 1
        if image_reader.scalable:  # Decode smaller as long as that leaves twice the output.
            shrink = max(
                s for s in SHRINKS if s == 1 or (rows >= 2 * s * height and columns >= 2 * s * width)
            )
        if shrink == 1 and part[2:] == (height, width):
            return resample(image_reader.read_padded(self.window, 1), height, width, kind)
        turn = TURNS[image_reader.orientation]
        y = _Axis(top, rows, image_reader.height, turn.flip_rows, shrink).plan(height, part[0], part[2], kind)
        x = _Axis(left, columns, image_reader.width, turn.flip_columns, shrink).plan(
            width, part[1], part[3], kind
        )
        source = image_reader.read_padded((y[0], x[0], y[1], x[1]), shrink)
        return resample(source, part[2], part[3], kind, (y[2], x[2], y[3], x[3]))


class _Axis(NamedTuple):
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
