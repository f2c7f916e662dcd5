"""Finds an entry of the memory cache by its key, which stands for all that the entry was made from.

Entries never change, so nothing here takes a lock. The index is a few hash tables, each larger than the one before
and used only where that one's bucket is full, so that it takes memory in step with the number of entries.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.memory import ALIGNMENT, MOST_BYTES, MemoryCache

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

    def put(self, key: Key, facts: Facts, data: bytes | memoryview) -> None:
        """The slot is written last, so nobody finds the entry of a writer that was killed."""
        low, high = key
        # Servers that go through the same files in the same order all decode each, but only the first keeps it.
        if self.get(key) or not self.admits(key, len(data)):
            return
        for table in self._tables:
            bucket = table[low % len(table)]
            if self._vacancy(bucket) is not None:
                if place := self.memory.append(_HEADER.pack(*key, *facts), data):
                    generation = place.generation & _GENERATION_MASK
                    slot = high >> _TAG_SHIFT << _TAG_SHIFT | generation << _PLACE_BITS
                    # Another writer may have taken a slot meanwhile.
                    bucket[self._vacancy(bucket) or 0] = slot | place.offset // ALIGNMENT + 1
                return
        self.memory.usage.refuse(high)

    def _vacancy(self, bucket: NDArray[np.uint64]) -> int | None:
        return next(
            (n for n, slot in enumerate(bucket.tolist()) if not slot or self._offset(slot) is None), None
        )
