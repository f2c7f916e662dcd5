"""The pixel cache: decoded samples under a key of what they were made from. It knows no dataset and no index."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.entries import Entries, Facts, Key
from loader_server.cache.fields import pack_fields, unpack_fields
from loader_server.cache.memory import MemoryCache
from loader_server.config.model import CacheConfig
from loader_server.sample.field import Field, Opaque
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import SHRINKS, ImageReader, Pixels, Region, cut, shrunk
from loader_server.sample.sample import Sample

_STACKED_PIXELS = 96 * 96
"""Up to this size, Python's cost for each sample outweighs the pixels'."""
_OTHER_FIELDS = -1
"""Each image of a sample has an entry for each shrink. One more holds its other fields."""


def open_cache(config: CacheConfig, memory: MemoryCache | None) -> "PixelCache | None":
    """The cache over this memory tier and the section's disk tier. It starts no thread, and survives a fork."""
    return PixelCache(memory) if memory else None


class PixelCache:
    def __init__(self, memory: MemoryCache) -> None:
        self.memory = memory
        self.entries = Entries(memory)

    @property
    def floor(self) -> int:
        """Pixels that were read are good if this has not moved meanwhile."""
        return self.memory.floor

    def get(
        self, key: Key, names: tuple[str, ...], max_pixels: int, read: Callable[[], Sample]
    ) -> Sample | None:
        """The sample with these fields. `read` is called if a shrink that is not kept is wanted later."""
        others = self._other_fields(key) if len(names) > 1 else {}
        if others is None:
            return None
        fields: dict[str, Field] = {}
        for number, name in enumerate(names):
            if name in others:
                fields[name] = others[name]
            elif reader := self.find(_part(key, number), functools.partial(_reader_of, read, name)):
                fields[name] = LazyImage.of(reader, "uint8", max_pixels)
            else:
                return None
        return Sample(fields)

    def keep(self, key: Key, sample: Sample) -> None:
        """Have a sample that was just read kept. Its images are stored when their pixels are first wanted."""
        if not all(map(_is_keepable, sample.fields.values())):
            return
        for number, (name, field) in enumerate(sample.fields.items()):
            if isinstance(field, LazyImage):
                sample.fields[name] = field.with_reader(self.caching(_part(key, number), field.reader))
        rest = _part(key, _OTHER_FIELDS)
        if len(sample.fields) > 1 and self.fits(*sample.size) and not self.entries.get(rest):
            others = {n: f for n, f in sample.fields.items() if not isinstance(f, LazyImage)}
            if packed := pack_fields(others):
                self.entries.put(rest, Facts(1, len(packed)), packed)

    def find(self, key: Key, original: Callable[[], ImageReader]) -> ImageReader | None:
        """A reader of one image, if it is kept at any shrink."""
        for shrink in SHRINKS:
            if entry := self.entries.get(_at(key, shrink)):
                return _CachedReader(self, key, entry[0], original, {shrink: entry})
        return None

    def caching(self, key: Key, reader: ImageReader) -> ImageReader:
        facts = Facts(reader.height, reader.width, 0, reader.orientation, reader.scalable)
        return _CachedReader(self, key, facts, lambda: reader, {})

    def fits(self, height: int, width: int) -> bool:
        return self.memory.has_room(3 * height * width)

    def holds(self, keys: NDArray[np.uint64], any_shrink: bool = False) -> NDArray[np.bool_]:
        """Whether the first image of each sample is kept."""
        held: NDArray[np.bool_] = self.entries.get_many(keys)[1] != 0
        for shrink in SHRINKS[1:] if any_shrink and not held.all() else ():
            held |= self.entries.get_many(keys ^ np.array(_at((0, 0), shrink), np.uint64))[1] != 0
        return held

    def stack(self, keys: NDArray[np.uint64]) -> Pixels | None:
        """A copy of the first image of each sample, if all are kept, small and of one size."""
        facts, offsets = self.entries.get_many(keys)
        height, width, channels = shape = facts[0, :3].tolist()
        if not offsets.all() or height * width > _STACKED_PIXELS or (facts[:, :3] != shape).any():
            return None
        return self.entries.read_many(offsets, height * width * channels).reshape(-1, *shape)

    def _other_fields(self, key: Key) -> dict[str, Field] | None:
        floor = self.memory.floor
        if not (entry := self.entries.get(_part(key, _OTHER_FIELDS))):
            return None
        packed = bytes(self.memory.view[entry[1] : entry[1] + entry[0].width])
        # It is whole unless memory was given back meanwhile.
        return unpack_fields(packed) if floor == self.memory.floor else None


class _CachedReader(ImageReader):
    """Decodes the whole image and keeps it while there is room, and only the region once there is none."""

    def __init__(
        self,
        cache: PixelCache,
        key: Key,
        facts: Facts,
        original: Callable[[], ImageReader],
        known: dict[int, tuple[Facts, int]],
    ) -> None:
        self.height, self.width, self.orientation = facts.height, facts.width, facts.orientation
        self.scalable = bool(facts.scalable)
        self._cache, self._key, self._facts, self._original, self._known = cache, key, facts, original, known

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        pixels = self._whole(shrink)
        return self._original().read(region, shrink) if pixels is None else cut(pixels, region)

    def _whole(self, shrink: int) -> Pixels | None:
        cache, size = self._cache, (shrunk(self.height, shrink), shrunk(self.width, shrink))
        if entry := self._known.get(shrink) or cache.entries.get(_at(self._key, shrink)):
            return np.ndarray((*size, entry[0].channels), np.uint8, cache.memory.view, entry[1])
        if not cache.entries.admits(_at(self._key, shrink), 3 * size[0] * size[1]):
            return None
        return cache.entries.put_image(_at(self._key, shrink), self._facts, self._original(), shrink)


def _part(key: Key, number: int) -> Key:
    return key[0] ^ (number & 0xFF) << 4, key[1]


def _at(key: Key, shrink: int) -> Key:
    return key[0] ^ shrink - 1, key[1]


def _is_keepable(field: Field) -> bool:
    """Floats and enlarged thin images are too large to be worth keeping."""
    if isinstance(field, LazyImage):
        return not (field.is_float or field.stretched)
    return not isinstance(field, Opaque)


def _reader_of(read: Callable[[], Sample], name: str) -> ImageReader:
    return read().of_type(LazyImage)[name].reader
