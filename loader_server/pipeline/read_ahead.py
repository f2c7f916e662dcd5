"""Starts the disk cache's reads for a chunk's samples before they are computed.

A sample's random draws are known beforehand. So its transforms are run on an image without pixels, up to the
point where they ask for some. That is only a hint: if it is wrong, a read is made later.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence

from loader_server.cache.entries import Facts, Key
from loader_server.cache.pixels import PixelCache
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


def reading_ahead(
    cache: PixelCache, keys: Sequence[Key | None], fields: int, chain: Chain, draws: Sequence[Draws]
) -> Iterator[int]:
    """Each row, once the reads for it and for some after it are under way."""
    assert cache.disk
    disk, planned, runway = cache.disk, deque[float](), 0.0
    for row in range(len(keys)):
        if (
            not planned or disk.share_ahead <= 0.5
        ):  # Several at a time, while their code is in the CPU's cache.
            while (ahead := row + len(planned)) < len(keys) and (not planned or disk.share_ahead < 1):
                window = functools.partial(_window, chain, draws[ahead])
                planned.append(cache.read_ahead(key, fields, window, runway) if (key := keys[ahead]) else 0.0)
                runway += planned[-1]
        yield row
        runway -= planned.popleft()


def _window(chain: Chain, draws: Draws, facts: Facts) -> tuple[Region, int]:
    sample = Sample({"image": LazyImage.of(_Probe(facts))})
    try:
        chain.begin(sample, draws)
        sample.image.pixels()
    except _Wanted as wanted:
        return wanted.args[0], wanted.args[1]
    except Exception:  # It is raised again, and reported, when the sample is computed.
        pass
    return (0, 0, 1, 1), 1
