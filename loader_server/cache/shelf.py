"""Where in the memory cache each sample of one source, after one list of leading steps, is kept."""

import pickle
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.memory import Memory
from loader_server.decode.photo import SHRINKS, Photo, Pixels, Window, cut, shrunk
from loader_server.shared_memory import shared_zeros
from loader_server.transforms.annotations import Annotations

_NOTES = len(SHRINKS)
"""The slot after those for the pixels at each shrink."""
_HEIGHT, _WIDTH, _CHANNELS, _ORIENTATION, _SCALABLE, _NOTE_BYTES = range(6)
_STACKED_PIXELS = 96 * 96
"""Up to this size, Python's cost for each sample outweighs the pixels'."""


class Shelf:
    """Its tables are shared by all loaders. They take memory only where they have been written."""

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        self._offsets = shared_zeros((_NOTES + 1, size), np.int64)
        self._facts = shared_zeros((size, 6), np.int32)
        self._stamps = shared_zeros((size,), np.uint64)

    def review(self, indices: NDArray[np.int64], versions: NDArray[np.uint64]) -> None:
        """Forget samples whose files have changed."""
        stamps = self._stamps[indices]
        if len(changed := indices[(stamps != versions) & (stamps != 0)]):
            self.memory.announce_edit()
            self._offsets[:, changed] = self._stamps[changed] = 0

    def knows(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        known: NDArray[np.bool_] = self._stamps[indices] != 0
        return known

    def holds(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self._offsets[0, indices] >= self.memory.floor
        return held

    def facts(self, index: int, version: int) -> list[int] | None:
        known = version and self._stamps.item(index) == version
        facts: list[int] | None = self._facts[index].tolist() if known else None
        return facts

    def pixels(self, index: int, facts: list[int], shrink: int) -> Pixels | None:
        offset = self._offsets.item(shrink.bit_length() - 1, index)
        if offset < self.memory.floor:
            return None
        shape = (shrunk(facts[_HEIGHT], shrink), shrunk(facts[_WIDTH], shrink), facts[_CHANNELS])
        return np.ndarray(shape, np.uint8, self.memory.view, offset)

    def annotations(self, index: int, facts: list[int]) -> Annotations | None:
        """Raises `LookupError` if the sample has some that are no longer kept."""
        if not facts[_NOTE_BYTES]:
            return None
        generation, offset = self.memory.generation, self._offsets.item(_NOTES, index)
        packed = bytes(self.memory.view[offset : offset + facts[_NOTE_BYTES]])
        if offset < self.memory.floor or generation != self.memory.generation:
            raise LookupError(index)
        annotations: Annotations = pickle.loads(packed)  # Written by a loader of this server.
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
        photo: Photo,
        shrink: int,
        pixels: Pixels,
        notes: Annotations | None,
    ) -> None:
        if not version:  # The file was missing a moment ago.
            return
        packed = pickle.dumps(notes, protocol=5) if notes else b""
        offset = self.memory.append(np.ascontiguousarray(pixels).reshape(-1).data)
        notes_offset = self.memory.append(packed) if packed and offset else 0
        if not offset or (packed and not notes_offset):
            return
        facts = [photo.height, photo.width, pixels.shape[2], photo.orientation, photo.scalable, len(packed)]
        with self.memory.locked() as held:
            if not held:
                return
            if self._stamps[index] and self.facts(index, version) != facts:
                self.memory.announce_edit()
                self._offsets[:, index] = 0
            self._facts[index] = facts
            self._offsets[_NOTES, index] = notes_offset
            self._offsets[shrink.bit_length() - 1, index] = offset
            self._stamps[index] = version


class ShelvedPhoto(Photo):
    """Reads from the shelf, and calls `miss` for a shrink that is not there."""

    def __init__(self, shelf: Shelf, index: int, facts: list[int], miss: Callable[[], Photo]) -> None:
        self.height, self.width, _, self.orientation, scalable, _ = facts
        self.scalable = bool(scalable)
        self._shelf, self._index, self._facts, self._miss = shelf, index, facts, miss

    def read(self, window: Window, shrink: int = 1) -> Pixels:
        pixels = self._shelf.pixels(self._index, self._facts, shrink)
        return self._miss().read(window, shrink) if pixels is None else cut(pixels, window)


class ShelvingPhoto(Photo):
    """Decodes the whole image and keeps it while there is room, and only the window once there is none."""

    def __init__(self, photo: Photo, memory: Memory, keep: Callable[[int, Pixels], None]) -> None:
        self.height, self.width = photo.height, photo.width
        self.scalable, self.orientation = photo.scalable, photo.orientation
        self._photo, self._memory, self._keep = photo, memory, keep

    def read(self, window: Window, shrink: int = 1) -> Pixels:
        if not self._fits(shrink):
            return self._photo.read(window, shrink)
        pixels = self._photo.whole(shrink)
        self._keep(shrink, pixels)
        return cut(pixels, window)

    def read_padded(self, window: Window, shrink: int) -> Pixels:
        return self.read(window, shrink) if self._fits(shrink) else self._photo.read_padded(window, shrink)

    def _fits(self, shrink: int) -> bool:
        return self._memory.has_room(3 * shrunk(self.height, shrink) * shrunk(self.width, shrink))
