"""An image whose regions come from the disk tier where that is quicker, and from its decoder otherwise."""

import time
from collections.abc import Callable

from loader_server.cache.disk.tier import DiskCache
from loader_server.cache.entries import Facts, Key
from loader_server.sample.reader import ImageReader, Pixels, Region, cut, shrunk


class DiskReader(ImageReader):
    """An image that the disk lacks is decoded whole and added while the disk takes it."""

    def __init__(
        self,
        disk: DiskCache,
        key_at: Callable[[int], Key],
        facts: Facts,
        original: Callable[[], ImageReader],
        fills: bool,
        seconds: float = 0.0,
    ) -> None:
        """`key_at` gives the key for a shrink. `seconds` is what opening the original has taken."""
        self.height, self.width, self.orientation = facts.height, facts.width, facts.orientation
        self.scalable = bool(facts.scalable)
        self._disk, self._key_at, self._facts, self._seconds = disk, key_at, facts, seconds
        self._open, self._fills = original, fills
        self._original: ImageReader | None = None
        self._counted = False

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        disk, key, (top, left, rows, columns) = self._disk, self._key_at(shrink), region
        if (entry := disk.get(key)) and (data := disk.read(entry, top, rows)) is not None:
            disk.hits += entry.is_image and not self._counted
            self._counted = True
            shape = rows, shrunk(self.width, shrink), entry.facts.channels
            return data.reshape(shape)[:, left : left + columns]
        began = time.thread_time() - self._seconds
        original = self._original = self._original or self._open()
        size = 3 * shrunk(self.height, shrink) * shrunk(self.width, shrink)
        lacking = self._fills and not (entry and disk.get(key))  # A damaged entry has just been removed.
        if lacking and disk.takes(key, size):
            whole = original.whole(shrink)
            disk.put(key, self._facts._replace(channels=whole.shape[2]), whole, time.thread_time() - began)
            return cut(whole, region)
        pixels = original.read(region, shrink)
        if lacking:
            disk.decline(key, size, time.thread_time() - began)
        return pixels
