"""The pixel cache: decoded samples under a key of what they were made from. It knows no dataset and no index."""

import copy
import functools
from collections import deque
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import features

from loader_protocol.report import CacheReport
from loader_server.cache.disk.index import Entry
from loader_server.cache.disk.reader import DiskReader
from loader_server.cache.disk.tier import DiskCache
from loader_server.cache.entries import Entries, Facts, Key
from loader_server.cache.fields import pack_fields, unpack_fields
from loader_server.cache.memory import MemoryCache
from loader_server.config.model import CacheConfig
from loader_server.sample import resample
from loader_server.sample.field import Field, Opaque
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import SHRINKS, ImageReader, Pixels, Region, cut, shrunk
from loader_server.sample.sample import Sample

_STACKED_PIXELS = 96 * 96
"""Up to this size, Python's cost for each sample outweighs the pixels'."""
_OTHER_FIELDS = -2
"""Each image of a sample has an entry for each shrink. One more holds its other fields."""
_RECENT_KEYS = 32
_HIT_SECONDS, MISS_SECONDS = 0.00025, 0.001
"""About what an image takes a worker when it is cached, and when it is not."""


def open_cache(config: CacheConfig, memory: MemoryCache | None) -> "PixelCache | None":
    """The cache over this memory tier and the section's disk tier. It starts no thread, and survives a fork."""
    disk = DiskCache(Path(config.dir), config.disk) if config.dir and config.disk else None
    return PixelCache(memory, disk) if memory or disk else None


@functools.cache
def libraries() -> str:
    """The versions of all that makes pixels. Every key covers them."""
    resizer = f"cykooz.resizer {version('cykooz.resizer')}" if resample.has_simd() else "no SIMD resizer"
    jpeg = features.version("libjpeg_turbo") or features.version("jpg")
    return (
        f"loader-server {version('loader-server')}, Pillow {version('pillow')}, libjpeg {jpeg}, "
        f"OpenCV {cv2.__version__}, {resizer}"
    )


class PixelCache:
    """Memory is asked first, then the disk, then the decoder. Each tier is filled from those after it."""

    def __init__(self, memory: MemoryCache | None, disk: DiskCache | None = None) -> None:
        self.memory, self.disk = memory, disk
        self.entries = Entries(memory) if memory else None
        self.fills_memory = self.fills_disk = True
        """Whether what is read from now on may be added to each tier."""
        self._recent: deque[Key] = deque(maxlen=_RECENT_KEYS)

    @property
    def layout(self) -> int:
        """Pixels that were read are good if this has not changed meanwhile."""
        return self.memory.layout if self.memory else 0

    def without_disk(self) -> "PixelCache | None":
        other = copy.copy(self)
        other.disk = None
        return other if self.memory else None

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

    def keep(self, key: Key, sample: Sample, seconds: float = 0.0) -> None:
        """Have a sample kept that has just taken `seconds` to read. Its images are stored when first wanted."""
        if not all(map(_is_keepable, sample.fields.values())):
            return
        for number, (name, field) in enumerate(sample.fields.items()):
            if isinstance(field, LazyImage):
                reader = self.caching(_part(key, number), field.reader, seconds)
                sample.fields[name] = field.with_reader(reader)
        if len(sample.fields) > 1 and (self.fits(*sample.size) or (self.disk and self.fills_disk)):
            others = {n: f for n, f in sample.fields.items() if not isinstance(f, LazyImage)}
            if packed := pack_fields(others):
                self._keep_in_memory(_part(key, _OTHER_FIELDS), packed, *sample.size)
                if self.disk and self.fills_disk:
                    self.disk.put_bytes(_part(key, _OTHER_FIELDS), packed, seconds + MISS_SECONDS)

    def find(self, key: Key, original: Callable[[], ImageReader]) -> ImageReader | None:
        """A reader of one image, if it is kept at any shrink."""
        if self.entries:
            for shrink in SHRINKS:
                if entry := self.entries.get(_at(key, shrink)):
                    if self.disk:
                        self._copy_to_disk(_at(key, shrink), shrink)
                        original = functools.partial(self._over_disk, key, entry[0], original)
                    return _CachedReader(self.entries, key, entry[0], original, {shrink: entry})
        if stored := self._on_disk(key):
            return self._over_memory(key, stored.facts, self._over_disk(key, stored.facts, original))
        return None

    def caching(self, key: Key, reader: ImageReader, seconds: float = 0.0) -> ImageReader:
        facts = Facts(reader.height, reader.width, 0, reader.orientation, reader.scalable)
        return self._over_memory(key, facts, self._over_disk(key, facts, lambda: reader, seconds))

    def find_bytes(self, key: Key) -> Pixels | None:
        """What `keep_bytes` has kept. It may be a view, subject to `layout`."""
        if self.entries and (entry := self.entries.get(key)):
            self._copy_to_disk(key)
            return np.frombuffer(self.entries.memory.view, np.uint8, entry[0].width, entry[1])
        if (data := self.disk.get_bytes(key) if self.disk else None) is None:
            return None
        if self.entries and self._may_fill(key):
            self.entries.put(key, Facts(1, len(data)), data)
        return np.frombuffer(data, np.uint8)

    def keep_bytes(self, key: Key, seconds: float, *parts: bytes | memoryview) -> None:
        """The parts are kept end to end. Having them saves `seconds`."""
        if self.entries and self._may_fill(key):
            self.entries.put(key, Facts(1, sum(map(len, parts))), *parts)
        if self.disk and self.fills_disk:
            self.disk.put_bytes(key, b"".join(parts), seconds)

    def fits(self, height: int, width: int) -> bool:
        """Whether either tier has room for such an image."""
        on_disk = self.disk and self.fills_disk and not self.disk.writer.is_full(3 * height * width)
        return bool(on_disk) or self._fits_memory(height, width)

    @property
    def takes_more(self) -> bool:
        """Whether images of an ordinary size are being added to memory."""
        return self._fits_memory(1024, 1024)

    def read_ahead(
        self, key: Key, fields: int, window: Callable[[Facts], tuple[Region, int]], runway: float
    ) -> float:
        """Start the reads for a sample that is wanted in `runway` seconds. Gives how long it will then take.

        `window` says which region of an image will be read, and at which shrink.
        """
        assert self.disk
        disk, seconds, entries = self.disk, 0.0, self.entries
        for number in range(fields):
            part = _part(key, number)
            if entries and entries.get(part):
                seconds += _HIT_SECONDS
            elif first := self._on_disk(part):
                (top, _, rows, _), shrink = window(facts := first.facts)
                at = _at(part, shrink)
                if entries and shrink > 1 and entries.get(at):
                    seconds += _HIT_SECONDS
                elif entry := first if first.key == at else disk.get(at):
                    if self._fits_memory(entry.rows, shrunk(facts.width, shrink)):
                        top, rows = 0, entry.rows
                    seconds += _HIT_SECONDS if disk.read_ahead(entry, top, rows, runway) else entry.seconds
        rest = _part(key, _OTHER_FIELDS)
        if seconds and fields > 1 and not (entries and entries.get(rest)) and (entry := disk.get(rest)):
            disk.read_ahead(entry, 0, 1, runway)
        return seconds or MISS_SECONDS

    def finish_chunk(self, counts: CacheReport) -> None:
        """Callers count all that `get` and `find` have served as hits. This moves the disk's share."""
        if disk := self.disk:
            disk.finish_chunk()
            hits = min(disk.hits, counts.hits)
            counts.hits, counts.misses = counts.hits - hits, counts.misses + hits
            counts.disk_hits, counts.disk_read = counts.disk_hits + hits, counts.disk_read + disk.bytes_read
            disk.hits = disk.bytes_read = 0

    def is_on_disk(self, key: Key) -> bool:
        return self._on_disk(key) is not None

    def holds(self, keys: NDArray[np.uint64], any_shrink: bool = False) -> NDArray[np.bool_]:
        """Whether the first image of each sample is in memory."""
        if not self.entries:
            return np.zeros(len(keys), bool)
        held: NDArray[np.bool_] = self.entries.get_many(keys)[1] != 0
        for shrink in SHRINKS[1:] if any_shrink and not held.all() else ():
            held |= self.entries.get_many(keys ^ np.array(_at((0, 0), shrink), np.uint64))[1] != 0
        return held

    def stack(self, keys: NDArray[np.uint64]) -> Pixels | None:
        """A copy of the first image of each sample, if all are kept, small and of one size."""
        if not self.entries:
            return None
        facts, offsets = self.entries.get_many(keys)
        height, width, channels = shape = facts[0, :3].tolist()
        if not offsets.all() or height * width > _STACKED_PIXELS or (facts[:, :3] != shape).any():
            return None
        return self.entries.read_many(offsets, height * width * channels).reshape(-1, *shape)

    def _on_disk(self, key: Key) -> Entry | None:
        return self.disk.get(*[_at(key, shrink) for shrink in SHRINKS]) if self.disk else None

    def _over_disk(
        self, key: Key, facts: Facts, original: Callable[[], ImageReader], seconds: float = 0.0
    ) -> ImageReader:
        if not self.disk:
            return original()
        return DiskReader(self.disk, functools.partial(_at, key), facts, original, self.fills_disk, seconds)

    def _over_memory(self, key: Key, facts: Facts, reader: ImageReader) -> ImageReader:
        if not (self.entries and self._may_fill(key)):
            return reader
        return _CachedReader(self.entries, key, facts, lambda: reader, {})

    def _may_fill(self, key: Key) -> bool:
        """Even a single pass may come back to an image, as when it cuts a large one into pieces."""
        if self.fills_memory:
            return True
        repeat = key in self._recent
        self._recent.append(key)
        return repeat

    def _fits_memory(self, height: int, width: int) -> bool:
        return bool(self.memory and self.fills_memory and self.memory.has_room(3 * height * width))

    def _keep_in_memory(self, key: Key, packed: bytes, height: int, width: int) -> None:
        """A sample's other fields are of no use there without its image."""
        if self.entries and self._fits_memory(height, width):
            self.entries.put(key, Facts(1, len(packed)), packed)

    def _from_memory(self, key: Key, shrink: int = 1) -> tuple[Facts, Pixels] | None:
        """A copy, which is whole even if memory is given back."""
        layout = self.layout
        if not (self.entries and (entry := self.entries.get(key))):
            return None
        facts, offset = entry
        shape = shrunk(facts.height, shrink), shrunk(facts.width, shrink), facts.channels
        pixels = np.ndarray(shape, np.uint8, self.entries.memory.view, offset).copy()
        return (facts, pixels) if layout == self.layout else None

    def _copy_to_disk(self, key: Key, shrink: int = 1) -> None:
        """Memory also holds what the disk was too busy to take, and what a server without it has decoded."""
        if (disk := self.disk) and self.fills_disk and disk.is_idle(key) and not disk.get(key):
            found = self._from_memory(key, shrink)
            if found and disk.takes(key, found[1].size):
                disk.put(key, *found, 0.0)

    def _other_fields(self, key: Key) -> dict[str, Field] | None:
        rest = _part(key, _OTHER_FIELDS)
        if found := self._from_memory(rest):
            self._copy_to_disk(rest)
            return unpack_fields(found[1].data)
        if not (self.disk and (image := self._on_disk(key)) and (packed := self.disk.get_bytes(rest))):
            return None
        self._keep_in_memory(rest, packed, image.facts.height, image.facts.width)
        return unpack_fields(packed)


class _CachedReader(ImageReader):
    """Decodes the whole image and keeps it while there is room, and only the region once there is none."""

    def __init__(
        self,
        entries: Entries,
        key: Key,
        facts: Facts,
        original: Callable[[], ImageReader],
        known: dict[int, tuple[Facts, int]],
    ) -> None:
        self.height, self.width, self.orientation = facts.height, facts.width, facts.orientation
        self.scalable = bool(facts.scalable)
        self._entries, self._key, self._facts = entries, key, facts
        self._original, self._known = original, known

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        pixels = self._whole(shrink)
        return self._original().read(region, shrink) if pixels is None else cut(pixels, region)

    def _whole(self, shrink: int) -> Pixels | None:
        entries, size = self._entries, (shrunk(self.height, shrink), shrunk(self.width, shrink))
        if entry := self._known.get(shrink) or entries.get(_at(self._key, shrink)):
            return np.ndarray((*size, entry[0].channels), np.uint8, entries.memory.view, entry[1])
        if not entries.admits(_at(self._key, shrink), 3 * size[0] * size[1]):
            return None
        return entries.put_image(_at(self._key, shrink), self._facts, self._original(), shrink)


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
