"""Keeps a remote source's files in the disk cache, as they were downloaded.

Most of such a sample's time is its download, and its file is usually far smaller than its pixels. So when both do
not fit for every sample, the smaller of the two comes first, and the other gets the room that is left.
"""

import os
import struct
from collections.abc import Callable

import xxhash

from loader_server.cache.disk.tier import DiskCache
from loader_server.cache.entries import Key
from loader_server.sources.base import Source

_DOWNLOAD_SECONDS = 0.02
_USABLE_SHARE = 0.9
_GOLDEN_RATIO = 0.6180339887
"""Its multiples spread evenly between 0 and 1."""


class Downloads:
    def __init__(self, source: Source, disk: DiskCache) -> None:
        self._source, self._disk = source, disk
        self._latest: tuple[Key, bytes] | None = None
        self._samples = self._file_bytes = self._pixel_bytes = 0

    def knows(self, index: int) -> bool:
        """Whether something of the sample may be kept, so that its version is worth a request."""
        return self._disk.get(self._name_key(index)) is not None

    def holds(self, index: int) -> bool:
        """Whether reading the sample needs no download."""
        try:
            return not self._source.reads_more_files and self._disk.get(self._file_key(index)) is not None
        except OSError:
            return False

    def read(self, index: int, download: Callable[[int], bytes]) -> bytes:
        # They share one version, and the others are downloaded in any case.
        if self._source.reads_more_files:
            return download(index)
        key = self._file_key(index)
        data = self._disk.get_bytes(key) or download(index)
        self._latest = key, data
        return data

    def keep(self, index: int, pixel_bytes: int) -> float:
        """For the sample just read, if unchanged. Gives the seconds of download that its pixels would save."""
        if not self._latest:
            return _DOWNLOAD_SECONDS
        (key, data), self._latest = self._latest, None
        self._samples += 1
        self._file_bytes, self._pixel_bytes = self._file_bytes + len(data), self._pixel_bytes + pixel_bytes
        if not self._gets_room(index, self._file_bytes, self._pixel_bytes):
            return _DOWNLOAD_SECONDS
        self._disk.put_bytes(key, data, _DOWNLOAD_SECONDS)
        return 0.0

    def note(self, index: int) -> None:
        self._disk.put_bytes(self._name_key(index), b"\0", _DOWNLOAD_SECONDS)

    def wants_pixels(self, index: int) -> bool:
        return self._gets_room(index, self._pixel_bytes, self._file_bytes)

    def _gets_room(self, index: int, size: int, other: int) -> bool:
        """The sizes are totals over the samples so far."""
        room = _USABLE_SHARE * self._disk.usage.limit * self._samples / self._source.size
        return size <= other or index * _GOLDEN_RATIO % 1 * size < room - other

    def _name_key(self, index: int) -> Key:
        return _key(b"name" + os.fsencode(self._source.name(index)))

    def _file_key(self, index: int) -> Key:
        return _key(b"file" + self._source.read_options.encode() + self._source.file_version(index))


def _key(data: bytes) -> Key:
    low, high = struct.unpack("QQ", xxhash.xxh3_128_digest(data))
    return low, high
