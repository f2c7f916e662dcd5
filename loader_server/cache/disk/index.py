"""Says where each entry lies, and holds a checksum for each band of its rows.

The file is a hash table of one block for each bucket, which doubles when a bucket is full. Readers take no lock:
a torn slot fails its own checksum. It is read with system calls, since a fault in a mapped file would be fatal.
"""

import contextlib
import os
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from loader_server.cache.disk.direct import BLOCK, Buffer, File
from loader_server.cache.disk.folder import INDEX, Folder
from loader_server.cache.entries import Facts, Key
from loader_server.cache.records import write_all
from loader_server.runtime.inputs.reads import discount

_SLOT = 128
_SLOTS = BLOCK // _SLOT
_KEY = struct.Struct("<QQ")
_HEAD = struct.Struct(f"<QQIQIIf{len(Facts._fields)}i")
_BANDS = (_SLOT - _HEAD.size) // 4 - 1
_SUMS = struct.Struct(f"<{_BANDS}I")
_SEGMENT_WORD = 4
_WORD = (1 << 32) - 1
_MIXER = 0x9E3779B97F4A7C15
_FIRST_BUCKETS = 4
_BUCKETS_AT_ONCE = 256


class Entry(NamedTuple):
    """Rows of equal length, end to end."""

    key: Key
    segment: int
    offset: int
    rows: int
    row_size: int
    seconds: float
    """What making it again would take."""
    facts: Facts
    sums: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.rows * self.row_size

    @property
    def is_image(self) -> bool:
        """Other bytes are kept as a single row."""
        return self.rows > 1

    @property
    def band_size(self) -> int:
        return max(-(-self.rows // _BANDS), -(-BLOCK // self.row_size)) * self.row_size

    def bands(self, top: int, rows: int) -> tuple[int, int]:
        """The start and the end of the bytes that must be read to verify these rows."""
        band, start, stop = self.band_size, top * self.row_size, (top + rows) * self.row_size
        return start - start % band, min(stop + -stop % band, self.size)

    def checksums(self, data: Buffer) -> tuple[int, ...]:
        """Of data that starts with a band."""
        view, band, seed = data.data, self.band_size, self.key[0]
        return tuple(
            [xxh3_64_intdigest(view[at : at + band], seed) & _WORD for at in range(0, len(view), band)]
        )

    def matches(self, data: Buffer, start: int) -> bool:
        first, sums = start // self.band_size, self.checksums(data)
        return sums == self.sums[first : first + len(sums)]


class Index:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._table: tuple[File, int] | None = None
        """The file, and its number of buckets."""

    def get(self, *keys: Key) -> Entry | None:
        """The first that is there. They must have the same second word, and so the same bucket."""
        try:
            found = self._find(keys) or (self.reopen() and self._find(keys))
        except OSError:
            return None
        if not found or _sealed(found[1][:-4]) != found[1]:
            return None
        low, high, segment, offset, rows, row_size, seconds, *facts = _HEAD.unpack_from(found[1])
        sums = _SUMS.unpack_from(found[1], _HEAD.size)
        return Entry((low, high), segment, offset, rows, row_size, seconds, Facts._make(facts), sums)

    def remove(self, key: Key) -> None:
        """It takes no lock, so at worst it removes an entry that has just taken the slot."""
        with contextlib.suppress(OSError):
            if found := self._find([key]):
                file = self._folder.open(INDEX, os.O_WRONLY)
                os.pwrite(file.descriptor, bytes(_SLOT), found[0])

    def reopen(self) -> bool:
        """Whether there is a new file. One that was replaced has been emptied."""
        if self._table and self._table[0].size == self._table[1] * BLOCK:
            return False
        self._table = None
        with contextlib.suppress(FileNotFoundError):
            file = self._folder.open(INDEX, os.O_RDONLY)
            self._table = (file, buckets) if (buckets := _count_buckets(file)) else None
        return self._table is not None

    def forget_file(self) -> None:
        self._table = None

    def add(self, entries: list[Entry], live: Collection[int], count: int) -> None:
        """Only with the folder's lock. `live` are the segments that exist, and `count` is their entries'."""
        file = self._folder.open(INDEX, os.O_RDWR | os.O_CREAT)
        if not _count_buckets(file):
            os.ftruncate(file.descriptor, 0)
            os.ftruncate(file.descriptor, _FIRST_BUCKETS * BLOCK)
        for entry in entries:
            # Keys that crowd into one bucket must not make the table grow without end.
            while (place := _place(file, entry.key, live)) is None and file.size < 16 * _SLOT * count:
                file = self._doubled(file)
            if place is not None:
                head = _HEAD.pack(*entry.key, *entry[1:6], *entry.facts)
                sums = _SUMS.pack(*entry.sums, *[0] * (_BANDS - len(entry.sums)))
                write_all(file.descriptor, _sealed(head + sums), place)

    def _find(self, keys: Sequence[Key]) -> tuple[int, bytes] | None:
        """The slot's offset in the file, and its bytes."""
        if not (table := self._table):
            return None
        start = _bucket(keys[0], table[1]) * BLOCK
        bucket = os.pread(table[0].descriptor, BLOCK, start)
        discount(len(bucket))
        if keys[0][1].to_bytes(8, "little") in bucket:
            for key in keys:
                if (at := bucket.find(_KEY.pack(*key))) % _SLOT == 0:
                    return start + at, bucket[at : at + _SLOT]
        return None

    def _doubled(self, old: File) -> File:
        """Each bucket splits into two neighbours, so both files are gone through once, from start to end."""
        buckets = _count_buckets(old)
        with self._folder.replacing(INDEX) as new:
            for first in range(0, buckets, _BUCKETS_AT_ONCE):
                data = os.pread(old.descriptor, _BUCKETS_AT_ONCE * BLOCK, first * BLOCK)
                slots = np.frombuffer(data, "<u8").reshape(-1, 1, _SLOTS, _SLOT // 8)
                upper = (slots[..., 1:2] * np.uint64(_MIXER)) >> np.uint64(
                    64 - buckets.bit_length()
                ) & np.uint64(1)
                halves = np.concatenate([slots * (np.uint64(1) - upper), slots * upper], 1)
                write_all(new.descriptor, halves.tobytes(), 2 * first * BLOCK)
        return new


def _count_buckets(file: File) -> int:
    """Zero unless the file has a size that a table can have."""
    size = file.size
    return 0 if size & (size - 1) else size // BLOCK


def _bucket(key: Key, buckets: int) -> int:
    return (key[1] * _MIXER & (1 << 64) - 1) * buckets >> 64


def _place(file: File, key: Key, live: Collection[int]) -> int | None:
    """The slot that has this key, or else one that is empty or whose segment is gone."""
    start = _bucket(key, _count_buckets(file)) * BLOCK
    bucket = os.pread(file.descriptor, BLOCK, start)
    if (at := bucket.find(_KEY.pack(*key))) % _SLOT == 0:
        return start + at
    segments = np.frombuffer(bucket, "<u4")[_SEGMENT_WORD :: _SLOT // 4].tolist()
    return next((start + _SLOT * slot for slot, number in enumerate(segments) if number not in live), None)


def _sealed(slot: bytes) -> bytes:
    return slot + (xxh3_64_intdigest(slot) & _WORD).to_bytes(4, "little")
