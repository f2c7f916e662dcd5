"""Finds an entry of the memory cache by its key, which stands for all that the entry was made from.

Entries never change, so nothing here takes a lock. The index is a few hash tables, each larger than the one before
and used only where that one's bucket is full, so that it takes memory in step with the number of entries.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loader_server.cache.memory import MemoryCache
from loader_server.runtime.shared_memory import shared_zeros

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
_BUCKET = 8
_FIRST_BUCKETS, _GROWTH = 1 << 14, 8
_BYTES_PER_SLOT = 512
_OFFSET_BITS = 48
"""A slot holds an offset, below the top bits of its key's second half. It is 0 until it is first used."""
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1


class Entries:
    def __init__(self, memory: MemoryCache) -> None:
        self.memory = memory
        sizes = [_FIRST_BUCKETS]
        while sizes[-1] * _BUCKET * _BYTES_PER_SLOT < memory.most:
            sizes.append(sizes[-1] * _GROWTH)
        self._tables = [shared_zeros((size, _BUCKET), np.uint64) for size in sizes]

    def get(self, key: Key) -> tuple[Facts, int] | None:
        """The entry's facts, and the offset of its bytes in the memory."""
        low, high = key
        for table in self._tables:
            for slot in table[low % len(table)].tolist():
                if not slot:
                    return None
                if not (slot ^ high) >> _OFFSET_BITS and (offset := slot & _OFFSET_MASK) >= self.memory.floor:
                    header = _HEADER.unpack_from(self.memory.view, offset)
                    if header[:2] == key:
                        return Facts._make(header[2:]), offset + _HEADER.size
        return None

    def get_many(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """As `get`, with a row of facts for each key. The offset of an absent entry is 0."""
        offsets, rows = np.zeros(len(keys), np.int64), np.arange(len(keys))
        for table in self._tables:
            slots = table[keys[rows, 0] % np.uint64(len(table))]
            found = (slots & np.uint64(_OFFSET_MASK)).astype(np.int64)
            found[
                ((slots ^ keys[rows, 1:]) >> np.uint64(_OFFSET_BITS) != 0) | (found < self.memory.floor)
            ] = 0
            offsets[rows] = found.max(1)
            if not len(rows := rows[(offsets[rows] == 0) & (slots[:, -1] != 0)]):
                break
        if not offsets.any():
            return np.zeros((len(keys), len(Facts._fields)), np.int32), offsets
        headers = self.read_many(offsets, _HEADER.size)
        present = (headers.view(np.uint64)[:, :2] == keys).all(1) & (offsets != 0)
        return headers.view(np.int32)[:, 4 : 4 + len(Facts._fields)], (offsets + _HEADER.size) * present

    def read_many(self, offsets: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
        """A copy of `size` bytes from each offset."""
        view = self.memory.view
        rows: NDArray[np.uint8] = np.ndarray((len(view) - size + 1, size), np.uint8, view, strides=(1, 1))[
            offsets
        ]
        return rows

    def put(self, key: Key, facts: Facts, data: bytes | memoryview) -> None:
        low, high = key
        if not (offset := self.memory.append(_HEADER.pack(*key, *facts), data)):
            return
        for table in self._tables:
            bucket = table[low % len(table)]
            for place, slot in enumerate(bucket.tolist()):
                if slot & _OFFSET_MASK < self.memory.floor:
                    bucket[place] = high & ~_OFFSET_MASK | offset
                    return
