"""The tile store on disk: one file of records and one log that says where each is, both only appended to.

Nothing in either file is trusted. A record's checksum also covers its sample's name and version, so a changed
source file, a torn write, a full disk or a damaged store all look the same: a miss, and a fresh record.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from loader_server.cache.records import verified, wait_for_lock, with_checksum, write_all
from loader_server.errors import ServerError
from loader_server.runtime.logs import log
from loader_server.runtime.shared_memory import shared_zeros

VERSION = 1

_ENTRY = np.dtype([("name", "<u8"), ("offset", "<u8"), ("length", "<u8")])
_MAX_RECORD = 1 << 30
_LOCK_SECONDS = 1


class Store:
    """One source's view of the store. An empty record says that the file cannot be tiled."""

    def __init__(self, cache_dir: Path, size: int, name: Callable[[int], str]) -> None:
        self._folder = cache_dir / f"tiles-{VERSION}"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._records, self._log = self._open("records"), self._open("log")
        except OSError as error:
            raise ServerError(f"cannot use cache.dir {cache_dir}: {error.strerror}.") from None
        self._name = name
        self._keys = np.fromiter((self._key(index) for index in range(size)), np.uint64, size)
        self._by_key = np.argsort(self._keys).astype(np.intp)
        self._places = shared_zeros((size, 2), np.uint64)
        self._log_read = 0
        self.writable = os.access(self._folder / "records", os.W_OK)
        self._catch_up()

    def may_hold(self, index: int) -> bool:
        return bool(self._places[index, 1])

    def get(self, index: int, file_version: bytes) -> memoryview | None:
        record = self._read(index, file_version)
        if record is None and self._catch_up():  # Another worker or server may have added it.
            record = self._read(index, file_version)
        return record

    def put(self, index: int, file_version: bytes, record: bytes) -> None:
        """Raises `OSError` if the disk does not take it."""
        data = with_checksum(record, self._record_key(index, file_version))
        if not wait_for_lock(fcntl.lockf, self._log, _LOCK_SECONDS):
            return
        try:
            offset = os.fstat(self._records).st_size
            write_all(self._records, data, offset)
            end = os.fstat(self._log).st_size
            entry = np.array((self._keys[index], offset, len(data)), _ENTRY)
            write_all(self._log, entry.tobytes(), end - end % _ENTRY.itemsize)  # Over a torn entry, if any.
        finally:
            fcntl.lockf(self._log, fcntl.LOCK_UN)
        self._places[index] = offset, len(data)

    def give_up_writing(self, error: OSError) -> None:
        self.writable = False
        log.warning("Cannot add to the tile store in %s: %s. Going on without.", self._folder, error.strerror)

    def _open(self, name: str) -> int:
        path = self._folder / name
        read_only = path.exists() and not os.access(path, os.W_OK)
        return os.open(path, os.O_RDONLY if read_only else os.O_RDWR | os.O_CREAT, 0o666)

    def _key(self, index: int) -> int:
        return xxhash.xxh3_64_intdigest(os.fsencode(self._name(index)))

    def _record_key(self, index: int, file_version: bytes) -> int:
        return xxhash.xxh3_64_intdigest(file_version, self._keys.item(index))

    def _read(self, index: int, file_version: bytes) -> memoryview | None:
        offset, length = self._places[index].tolist()
        if not 0 < length <= _MAX_RECORD:
            return None
        try:
            data = memoryview(os.pread(self._records, length, offset))
        except (OSError, OverflowError):
            return None
        return verified(data, self._record_key(index, file_version))

    def _catch_up(self) -> bool:
        """Read the entries that are new to this process, and say whether there were any."""
        before = self._log_read
        with contextlib.suppress(OSError):
            while len(data := os.pread(self._log, _ENTRY.itemsize << 12, self._log_read)) >= _ENTRY.itemsize:
                entries = np.frombuffer(data, _ENTRY, len(data) // _ENTRY.itemsize)
                self._log_read += entries.nbytes
                nearest = np.searchsorted(self._keys, entries["name"], sorter=self._by_key)
                indices = self._by_key[np.minimum(nearest, len(self._keys) - 1)]
                ours = self._keys[indices] == entries["name"]
                self._places[indices[ours]] = np.stack([entries["offset"], entries["length"]], 1)[ours]
        return self._log_read > before
