"""Where in the memory cache each sample of one source, after one list of leading transforms, is kept."""

import pickle
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.memory import MemoryCache
from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sample.field import Field
from loader_server.sample.reader import SHRINKS, ImageReader, Pixels, Region, cut, shrunk

_NOTES = len(SHRINKS)
"""The slot after those for the pixels at each shrink."""
_HEIGHT, _WIDTH, _CHANNELS, _ORIENTATION, _SCALABLE, _NOTE_BYTES = range(6)
_STACKED_PIXELS = 96 * 96
"""Up to this size, Python's cost for each sample outweighs the pixels'."""


class CacheIndex:
    """Its tables are shared by all workers. They take memory only where they have been written."""

    def __init__(self, memory: MemoryCache, size: int) -> None:
        self.memory = memory
        self._offsets = shared_zeros((_NOTES + 1, size), np.int64)
        self._facts = shared_zeros((size, 6), np.int32)
        self._file_versions = shared_zeros((size,), np.uint64)

    def review(self, indices: NDArray[np.int64], versions: NDArray[np.uint64]) -> None:
        """Forget samples whose files have changed."""
        file_versions = self._file_versions[indices]
        if len(changed := indices[(file_versions != versions) & (file_versions != 0)]):
            self.memory.announce_edit()
            self._offsets[:, changed] = self._file_versions[changed] = 0

    def knows(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        known: NDArray[np.bool_] = self._file_versions[indices] != 0
        return known

    def holds(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self._offsets[0, indices] >= self.memory.floor
        return held

    def facts(self, index: int, version: int) -> list[int] | None:
        known = version and self._file_versions.item(index) == version
        facts: list[int] | None = self._facts[index].tolist() if known else None
        return facts

    def pixels(self, index: int, facts: list[int], shrink: int) -> Pixels | None:
        offset = self._offsets.item(shrink.bit_length() - 1, index)
        if offset < self.memory.floor:
            return None
        shape = (shrunk(facts[_HEIGHT], shrink), shrunk(facts[_WIDTH], shrink), facts[_CHANNELS])
        return np.ndarray(shape, np.uint8, self.memory.view, offset)

    def annotations(self, index: int, facts: list[int]) -> Field | None:
        """Raises `LookupError` if the sample has some that are no longer kept."""
        if not facts[_NOTE_BYTES]:
            return None
        generation, offset = self.memory.generation, self._offsets.item(_NOTES, index)
        packed = bytes(self.memory.view[offset : offset + facts[_NOTE_BYTES]])
        if offset < self.memory.floor or generation != self.memory.generation:
            raise LookupError(index)
        annotations: Field = pickle.loads(packed)  # Written by a worker of this server.
        return annotations

    def stack(self, indices: NDArray[np.int64], versions: NDArray[np.uint64]) -> Pixels | None:
        """A copy of all these images, if all are kept, small and of one size."""
        offsets, facts = self._offsets[0, indices], self._facts[indices]
        height, width, channels, _, _, notes = facts[0].tolist()
        if notes or height * width > _STACKED_PIXELS or offsets.min() < self.memory.floor:
            return None
        if (facts[:, : _CHANNELS + 1] != facts[0, : _CHANNELS + 1]).any() or not versions.all():
            return None
        size, view = height * width * channels, self.memory.view
        at_every_offset = np.ndarray((len(view) - size + 1, size), np.uint8, view, strides=(1, 1))
        images: Pixels = at_every_offset[offsets].reshape(-1, height, width, channels)
        return images

    def put(
        self,
        index: int,
        version: int,
        image_reader: ImageReader,
        shrink: int,
        pixels: Pixels,
        notes: Field | None,
    ) -> None:
        if not version:  # The file was missing a moment ago.
            return
        packed = pickle.dumps(notes, protocol=5) if notes else b""
        offset = self.memory.append(np.ascontiguousarray(pixels).reshape(-1).data)
        notes_offset = self.memory.append(packed) if packed and offset else 0
        if not offset or (packed and not notes_offset):
            return
        facts = [
            image_reader.height,
            image_reader.width,
            pixels.shape[2],
            image_reader.orientation,
            image_reader.scalable,
            len(packed),
        ]
        with self.memory.locked() as held:
            if not held:
                return
            if self._file_versions[index] and self.facts(index, version) != facts:
                self.memory.announce_edit()
                self._offsets[:, index] = 0
            self._facts[index] = facts
            self._offsets[_NOTES, index] = notes_offset
            self._offsets[shrink.bit_length() - 1, index] = offset
            self._file_versions[index] = version


class CachedReader(ImageReader):
    """Reads from the cache, and calls `miss` for a shrink that is not there."""

    def __init__(
        self, cache: CacheIndex, index: int, facts: list[int], miss: Callable[[], ImageReader]
    ) -> None:
        self.height, self.width, _, self.orientation, scalable, _ = facts
        self.scalable = bool(scalable)
        self._shelf, self._index, self._facts, self._miss = cache, index, facts, miss

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        pixels = self._shelf.pixels(self._index, self._facts, shrink)
        return self._miss().read(window, shrink) if pixels is None else cut(pixels, window)


class CachingReader(ImageReader):
    """Decodes the whole image and keeps it while there is room, and only the window once there is none."""

    def __init__(
        self, image_reader: ImageReader, memory: MemoryCache, keep: Callable[[int, Pixels], None]
    ) -> None:
        self.height, self.width = image_reader.height, image_reader.width
        self.scalable, self.orientation = image_reader.scalable, image_reader.orientation
        self._image_reader, self._memory, self._keep = image_reader, memory, keep

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        if not self._fits(shrink):
            return self._image_reader.read(window, shrink)
        pixels = self._image_reader.whole(shrink)
        self._keep(shrink, pixels)
        return cut(pixels, window)

    def read_padded(self, window: Region, shrink: int) -> Pixels:
        return (
            self.read(window, shrink)
            if self._fits(shrink)
            else self._image_reader.read_padded(window, shrink)
        )

    def _fits(self, shrink: int) -> bool:
        return self._memory.has_room(3 * shrunk(self.height, shrink) * shrunk(self.width, shrink))
