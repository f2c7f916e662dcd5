"""Finds an entry of the memory cache by its key, which stands for all that the entry was made from.

Entries never change, so nothing here takes a lock. The index is a few hash tables, each larger than the one before
and used only where that one's bucket is full, so that it takes memory in step with the number of entries.
"""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.memory import ALIGNMENT, MOST_BYTES, MemoryCache
from loader_server.sample.reader import ImageReader, Pixels, shrunk

Key = tuple[int, int]
"""128 bits."""


class Facts(NamedTuple):
    """What an entry says about its bytes."""

    height: int
    width: int
    channels: int = 1
    orientation: int = 1
    scalable: int = 0


_HEADER = struct.Struct("<QQ5i28x")
_FIRST_BUCKETS, _GROWTH = 1 << 12, 8
_PLACE_BITS = (MOST_BYTES // ALIGNMENT).bit_length()
_GENERATION_BITS = 18
_TAG_SHIFT = _PLACE_BITS + _GENERATION_BITS
"""A slot holds the top bits of its key's second half, its block's generation, and 1 + its offset in units of the
alignment. It is 0 until it is first used."""
_PLACE_MASK, _GENERATION_MASK = (1 << _PLACE_BITS) - 1, (1 << _GENERATION_BITS) - 1


class Entries:
    def __init__(self, memory: MemoryCache) -> None:
        self.memory = memory
        self._generations = memory.generations.data
        self._tables, rest, size = [], memory.index, _FIRST_BUCKETS
        while len(rest) >= 2 * size:
            self._tables.append(rest[:size])
            rest, size = rest[size:], size * _GROWTH
        self._tables.append(rest)

    def get(self, key: Key) -> tuple[Facts, int] | None:
        """The entry's facts, and the offset of its bytes in the memory. This counts as a use of it."""
        low, high = key
        for table in self._tables:
            for slot in table[low % len(table)].tolist():
                if not slot:
                    return None
                if not (slot ^ high) >> _TAG_SHIFT and (offset := self._offset(slot)) is not None:
                    header = _HEADER.unpack_from(self.memory.view, offset)
                    if header[:2] == key:
                        self.memory.usage.touch(offset)
                        return Facts._make(header[2:]), offset + _HEADER.size
        return None

    def _offset(self, slot: int) -> int | None:
        """Where the slot's entry is, unless it has been freed."""
        offset = ((slot & _PLACE_MASK) - 1) * ALIGNMENT
        generation = self._generations[offset // self.memory.block_size]
        return None if (slot >> _PLACE_BITS ^ generation) & _GENERATION_MASK else offset

    def get_many(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """As `get`, with a row of facts for each key. The offset of an absent entry is 0."""
        memory, rows = self.memory, np.arange(len(keys))
        facts, offsets = np.zeros((len(keys), len(Facts._fields)), np.int32), np.zeros(len(keys), np.int64)
        for table in self._tables:
            buckets = table[keys[rows, 0] % np.uint64(len(table))]
            tagged = ((buckets ^ keys[rows, 1:]) >> np.uint64(_TAG_SHIFT) == 0) & (buckets != 0)
            slots, owners = buckets[tagged].view(np.int64), rows[tagged.nonzero()[0]]
            starts = ((slots & _PLACE_MASK) - 1) * ALIGNMENT
            live = (
                slots >> _PLACE_BITS ^ memory.generations[starts // memory.block_size]
            ) & _GENERATION_MASK == 0
            if live.any():
                starts, owners = starts[live], owners[live]
                headers = self.read_many(starts, _HEADER.size)
                right = (headers.view(np.uint64)[:, :2] == keys[owners]).all(1)
                starts, owners = starts[right], owners[right]
                facts[owners] = headers.view(np.int32)[right, 4 : 4 + len(Facts._fields)]
                offsets[owners] = starts + _HEADER.size
                memory.usage.touch(starts)
            if not len(rows := rows[(offsets[rows] == 0) & (buckets[:, -1] != 0)]):
                break
        return facts, offsets

    def read_many(self, offsets: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
        """A copy of `size` bytes from each offset."""
        view = self.memory.view
        rows: NDArray[np.uint8] = np.ndarray((len(view) - size + 1, size), np.uint8, view, strides=(1, 1))[
            offsets
        ]
        return rows

    def admits(self, key: Key, size: int) -> bool:
        """Whether there is room for this entry. Keys that are turned away make those out of use give way."""
        if not (room := self.memory.has_room(size)) and size < self.memory.limit:
            self.memory.usage.refuse(key[1])
        return room

    def put(self, key: Key, facts: Facts, *parts: bytes | memoryview) -> None:
        header = _HEADER.pack(*key, *facts)
        if not self.get(key):
            self._add(key, sum(map(len, parts)), lambda offset: self.memory.write_at(offset, header, *parts))

    def put_image(self, key: Key, facts: Facts, reader: ImageReader, shrink: int) -> Pixels:
        """Decode a whole image, and keep it if there is room. What it gives may be a view, subject to `layout`."""
        shape = shrunk(reader.height, shrink), shrunk(reader.width, shrink), 3
        size = math.prod(shape)

        def decode_in_place(offset: int) -> bool:
            view = self.memory.writable(offset, _HEADER.size + size)
            _HEADER.pack_into(view, 0, *key, *facts._replace(channels=3))
            reader.whole_into(np.ndarray(shape, np.uint8, view, _HEADER.size), shrink)
            return True

        if self.memory.has_huge_pages and reader.decodes_in_place:
            self._add(key, size, decode_in_place)
            if entry := self.get(key):
                return np.ndarray(shape, np.uint8, self.memory.view, entry[1])
        pixels = np.ascontiguousarray(reader.whole(shrink))
        self.put(key, facts._replace(channels=pixels.shape[2]), pixels.reshape(-1).data)
        return pixels

    def _add(self, key: Key, size: int, write: Callable[[int], bool]) -> None:
        """The slot is written last, so nobody finds the entry of a writer that was killed."""
        low, high = key
        if not self.admits(key, size):
            return
        buckets = (table[low % len(table)] for table in self._tables)
        if (bucket := next((each for each in buckets if self._vacancy(each) is not None), None)) is None:
            self.memory.usage.refuse(high)
        # Servers that read the same files in the same order fall into step. Only the first to finish keeps one.
        elif place := self.memory.append(_HEADER.size + size, lambda at: write(at) and not self.get(key)):
            generation = place.generation & _GENERATION_MASK
            slot = high >> _TAG_SHIFT << _TAG_SHIFT | generation << _PLACE_BITS
            # If others have filled the bucket meanwhile, one entry is lost.
            bucket[self._vacancy(bucket) or 0] = slot | place.offset // ALIGNMENT + 1

    def _vacancy(self, bucket: NDArray[np.uint64]) -> int | None:
        return next(
            (n for n, slot in enumerate(bucket.tolist()) if not slot or self._offset(slot) is None), None
        )
