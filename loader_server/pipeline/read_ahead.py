"""Starts the disk cache's reads for a chunk's samples before they are computed.

A sample's random draws are known beforehand. So its transforms are run on an image without pixels, up to the
point where they ask for some. If they then ask for others, a read is made later.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence

from loader_server.cache.entries import Facts, Key
from loader_server.cache.pixels import MISS_SECONDS, PixelCache
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import ImageReader, Pixels, Region
from loader_server.sample.sample import Sample
from loader_server.transforms.chain import Chain
from loader_server.transforms.transform import Draws


class _Wanted(Exception):
    """Its arguments are the region and the shrink."""


class _Probe(ImageReader):
    def __init__(self, facts: Facts) -> None:
        self.height, self.width, self.orientation = facts.height, facts.width, facts.orientation
        self.scalable = bool(facts.scalable)

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        raise _Wanted(window, shrink)


class ReadAhead:
    def __init__(self, cache: PixelCache, fields: int, chain: Chain, max_pixels: int) -> None:
        self.begun: dict[int, LazyImage] = {}
        """By row, what `Chain.begin` has made of a lone image without needing its pixels."""
        self.late: set[int] = set()
        """The rows that do without the disk, since it has more than enough to do."""
        self._cache, self._fields, self._chain, self._max_pixels = cache, fields, chain, max_pixels

    def rows(self, keys: Sequence[Key | None], draws: Sequence[Draws]) -> Iterator[int]:
        """Each row, once the reads for it and for some after it are under way."""
        cache, disk, planned, runway = self._cache, self._cache.disk, deque[float](), 0.0
        assert disk
        for row in range(len(keys)):
            # Several at a time, while the code is in the CPU's cache.
            if not planned or disk.share_ahead <= 0.5:
                while (ahead := row + len(planned)) < len(keys) and (not planned or disk.share_ahead < 1):
                    key, window = keys[ahead], functools.partial(self._window, ahead, draws[ahead])
                    if disk.is_behind(runway):
                        self.late.add(ahead)
                        planned.append(MISS_SECONDS)
                    else:
                        planned.append(cache.read_ahead(key, self._fields, window, runway) if key else 0.0)
                    runway += planned[-1]
            yield row
            runway -= planned.popleft()

    def _window(self, row: int, draws: Draws, facts: Facts) -> tuple[Region, int]:
        sample = Sample({"image": LazyImage.of(probe := _Probe(facts), "uint8", self._max_pixels)})
        try:
            self._chain.begin(sample, draws)
            if (image := sample.image).reader is probe and self._fields == 1:
                self.begun[row] = image
            image.pixels()
        except _Wanted as wanted:
            return wanted.args[0], wanted.args[1]
        except Exception:  # A transform needs the boxes, or will fail again when the sample is computed.
            return (0, 0, facts.height, facts.width), 1
        return (0, 0, 1, 1), 1
