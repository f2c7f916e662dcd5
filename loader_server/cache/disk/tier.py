"""Rows of bytes on disk, under 128-bit keys. Any method may do nothing, and none raises for the disk's sake."""

import contextlib
import os
import time
import weakref
from pathlib import Path

import numpy as np

from loader_server.cache.disk.direct import Buffer, File
from loader_server.cache.disk.folder import Folder, segment_name
from loader_server.cache.disk.index import Entry, Index
from loader_server.cache.disk.pacing import Pacer
from loader_server.cache.disk.reads import Read, Reads
from loader_server.cache.disk.space import Setting
from loader_server.cache.disk.writer import Usage, Writer
from loader_server.cache.entries import Facts, Key

_ORDINARY, _LARGEST = 1 << 20, 1 << 30
_MOST_AHEAD, _MOST_BYTES_AHEAD = 16, 16 << 20
_MOST_OPEN = 256
_SECONDS, _SECONDS_PER_BYTE = 1e-4, 2e-9
"""No decode is much faster. One that seems so was done before the cache could time it."""
_REFUSED = (OSError, MemoryError, RuntimeError)
"""The last is for a thread that cannot be started."""

_open: "weakref.WeakSet[DiskCache]" = weakref.WeakSet()


class DiskCache:
    def __init__(self, cache_dir: Path, setting: Setting) -> None:
        self.folder, self.usage = Folder(cache_dir), Usage()
        self.hits = self.bytes_read = 0
        """Of this process. A hit is an image, however many regions of it are read."""
        self._setting, self._index = setting, Index(self.folder)
        self._files: dict[int, File] = {}
        self._begin_process()
        _open.add(self)
        try:
            self.folder.create()
        except OSError as error:
            self.usage.error, self.usage.failed_at = error, time.monotonic()
        self.writer.measure()

    def _begin_process(self) -> None:
        """Threads, and what they were working on, do not survive a fork."""
        self.pacer = Pacer()
        self.writer = Writer(self.folder, self._index, self._setting, self.usage, self.pacer)
        self._reads = Reads(self.pacer)
        self._planned: dict[Key, tuple[Entry, Read | None]] = {}
        """Entries that are about to be wanted. One with no read is to be decoded."""
        self._ahead = self._bytes_ahead = 0
        self._declined: tuple[int, float] | None = None
        """If the latest read was not made: its size, and the seconds that it would have saved."""
        self._waited_at = time.thread_time(), time.monotonic()

    def is_beside(self, path: str) -> bool:
        """Whether a file is on the same disk."""
        try:
            return os.stat(path).st_dev == os.stat(self.folder.path).st_dev
        except (OSError, ValueError):
            return False

    def get(self, *keys: Key) -> Entry | None:
        """The first that is there. They must have the same second word."""
        for key in keys:
            if planned := self._planned.get(key):
                return planned[0]
        while entry := self._index.get(*keys):
            if self._file(entry):
                return entry
            if not (keys := keys[keys.index(entry.key) + 1 :]):
                break
        return None

    def read(self, entry: Entry, top: int = 0, rows: int = 1) -> Buffer | None:
        """These rows, end to end. None if they are damaged, or if making them again is quicker."""
        start, stop = entry.bands(top, rows)
        self.writer.note_hit(entry)
        planned, read = self._unplan(entry.key)
        if planned and not read:
            return None
        if read and not read.start <= start < stop <= read.stop:
            read.cancelled, read = True, None
        ahead = read is not None
        if not (read := read or self._start(entry, start, stop, 0.0)) or not self._wait(read, ahead):
            return None
        if (data := read.verified()) is None:
            self._index.remove(entry.key)
            return None
        first = top * entry.row_size - read.start
        return data[first : first + rows * entry.row_size]

    def read_ahead(self, entry: Entry, top: int, rows: int, runway: float) -> bool:
        """These rows are wanted in `runway` seconds. False if they would be late, and so are not read."""
        if entry.key not in self._planned:
            if read := self._start(entry, *entry.bands(top, rows), runway):
                self._ahead, self._bytes_ahead = self._ahead + 1, self._bytes_ahead + len(read.buffer)
            self._planned[entry.key] = entry, read
        return self._planned[entry.key][1] is not None

    def is_behind(self, runway: float) -> bool:
        """Whether a read like the one that was declined last would be too. Then no entry is worth looking up."""
        return bool(
            self._declined and not self.pacer.should_read(*self._declined, self._reads.queued, runway)
        )

    @property
    def share_ahead(self) -> float:
        """How much of what may be read ahead has been."""
        return max(self._ahead / _MOST_AHEAD, self._bytes_ahead / _MOST_BYTES_AHEAD)

    def finish_chunk(self) -> None:
        """Drop the reads that nothing has wanted."""
        for key in list(self._planned):
            if read := self._unplan(key)[1]:
                read.cancelled = True

    def takes(self, key: Key, size: int) -> bool:
        return 0 < size <= _LARGEST and self.writer.takes(key, size)

    def is_idle(self, key: Key) -> bool:
        """Whether it would take an entry of an ordinary size."""
        return self.takes(key, min(_ORDINARY, self.usage.limit // 16))

    def put(self, key: Key, facts: Facts, rows: Buffer, seconds: float) -> None:
        """For a key that `takes` has just accepted. Making the rows again would take `seconds`."""
        entry = Entry(key, 0, 0, len(rows), rows[0].size, _at_least(seconds, rows.size), facts)
        with contextlib.suppress(*_REFUSED):
            self.writer.put(entry, rows)

    def decline(self, key: Key, size: int, seconds: float) -> None:
        """For a key that `takes` has not accepted. If that was for lack of room, it may come to be made."""
        if self.writer.is_full(size):
            self.writer.note_refusal(key, size, _at_least(seconds, size))

    def get_bytes(self, key: Key) -> bytes | None:
        data = self.read(entry) if (entry := self.get(key)) else None
        return None if data is None else data.tobytes()

    def put_bytes(self, key: Key, data: bytes, seconds: float) -> None:
        if self.get(key):
            return
        if self.takes(key, len(data)):
            self.put(key, Facts(1, len(data), 0), np.frombuffer(data, np.uint8)[None], seconds)
        else:
            self.decline(key, len(data), seconds)

    def _unplan(self, key: Key) -> tuple[Entry | None, Read | None]:
        entry, read = self._planned.pop(key, (None, None))
        if read:
            self._ahead, self._bytes_ahead = self._ahead - 1, self._bytes_ahead - len(read.buffer)
        return entry, read

    def _start(self, entry: Entry, start: int, stop: int, runway: float) -> Read | None:
        patient = self.writer.displaces_before is not None
        if not (patient or self.pacer.should_read(stop - start, entry.seconds, self._reads.queued, runway)):
            self._declined = stop - start, entry.seconds
            return None
        self._declined = None
        try:
            read = self._reads.start(file, entry, start, stop) if (file := self._file(entry)) else None
        except _REFUSED:
            return None
        self.bytes_read += len(read.buffer) if read else 0
        return read

    def _wait(self, read: Read, ahead: bool) -> bool:
        waited = 0.0
        if not (done := read.done.acquire(blocking=False)):
            began, patient = time.monotonic(), self.writer.displaces_before is not None
            self.pacer.note_work(
                max(0.0, time.thread_time() - self._waited_at[0]), began - self._waited_at[1]
            )
            done = read.done.acquire(timeout=-1 if patient else self.pacer.patience(read.entry.seconds))
            self._waited_at = time.thread_time(), time.monotonic()
            waited, read.cancelled = self._waited_at[1] - began, not done
        self.pacer.settle(waited, read.entry.seconds if done else 0.0, ahead)
        return done

    def _file(self, entry: Entry) -> File | None:
        """The entry's segment, if that still holds it."""
        try:
            if not (file := self._files.get(entry.segment)):
                if len(self._files) >= _MOST_OPEN:
                    self._files = {}
                file = self.folder.open(segment_name(entry.segment), os.O_RDONLY).uncached()
                self._files[entry.segment] = file
            if file.size >= entry.offset + entry.size:
                return file
        except OSError:
            pass
        self._files.pop(entry.segment, None)
        return None


def _at_least(seconds: float, size: int) -> float:
    return max(seconds, _SECONDS + _SECONDS_PER_BYTE * size)


def _after_fork() -> None:
    for cache in _open:
        cache._begin_process()


os.register_at_fork(after_in_child=_after_fork)
