"""Reads remote files, and keeps track of their versions in tables that all workers share.

A version is learnt from the read itself where the store reports it, so a file that nobody has read costs no
other request. After that it is looked up at most once for each value of `pass_count`, which rises whenever a
trainer connects or starts an epoch. A file without a version goes by a hash of its bytes.
"""

import contextlib
import os
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import xxhash

from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sources.storage.drivers import reports_version
from loader_server.sources.storage.storage import Entry, Storage, each
from loader_server.sources.storage.urls import is_url, is_web

T = TypeVar("T")

IN_FLIGHT = 32
"""Reads that one worker has under way or holds unused."""
_PAGE = 1000
"""The names that one request of a listing gives."""
_MOST_LISTED = 10 * _PAGE
_LISTINGS_AT_ONCE = 4
_LISTING_SECONDS = 5.0
_CHUNK_LISTING_SECONDS = 1.0
"""After this long a chunk starts no more listings, and looks its other files up one by one."""


class Fetcher(Generic[T]):
    def __init__(self, read: Callable[[int], T]) -> None:
        self._read = read
        self._pool: tuple[int, ThreadPoolExecutor] | None = None
        self._waiting: deque[int] = deque()
        self._started: dict[int, Future[T]] = {}

    def expect(self, indices: Sequence[int]) -> None:
        """Replaces what was expected before."""
        for future in self._started.values():
            future.cancel()
        self._started, self._waiting = {}, deque(indices)
        self._top_up()

    def has_started(self, index: int) -> bool:
        return index in self._started

    def peek(self, index: int) -> T:
        """What `get` will give for a read that has started."""
        return self._started[index].result()

    def get(self, index: int) -> T:
        if index not in self._started:
            return self._read(index)
        while (first := next(iter(self._started))) != index:  # A cache had these after all.
            self._started.pop(first).cancel()
        future = self._started.pop(index)
        self._top_up()
        return future.result()

    def _top_up(self) -> None:
        while self._waiting and len(self._started) < IN_FLIGHT:
            if self._pool is None or self._pool[0] != os.getpid():  # Threads do not survive a fork.
                self._pool = os.getpid(), ThreadPoolExecutor(IN_FLIGHT)
            if (index := self._waiting.popleft()) not in self._started:
                self._started[index] = self._pool[1].submit(self._read, index)


class Checks:
    """At which `pass_count` each file, folder or shard was last looked up, by any worker."""

    def __init__(self, size: int) -> None:
        # Both hold `pass_count` plus one, so that zero means never.
        self._begun, self._done = shared_zeros((2, size), np.int32)

    def due(self, slots: Sequence[int], pass_count: int) -> list[int]:
        unique = np.unique(np.asarray(slots, np.int64))
        due: list[int] = unique[self._done[unique] <= pass_count].tolist()
        return due

    def note(self, slot: int, pass_count: int) -> None:
        self._done[slot] = pass_count + 1

    def run(self, slot: int, pass_count: int, look_up: Callable[[], object]) -> None:
        """Waits for a worker that is looking it up already, but not for ever: it may have died."""
        deadline = time.monotonic() + _LISTING_SECONDS
        while self._done[slot] <= pass_count < self._begun[slot] and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._done[slot] <= pass_count:
            self._begun[slot] = pass_count + 1
            look_up()
            self.note(slot, pass_count)


class _Folders:
    """The files of each folder that may be worth a listing. A web server's listing tells no versions."""

    def __init__(self, size: int, name: Callable[[int], str]) -> None:
        numbers, found = {"": 0}, array("i")
        for path in map(name, range(size)):
            folder = path.rpartition("/")[0] if is_url(path) and not is_web(path) else ""
            found.append(numbers.setdefault(folder, len(numbers)))
        self._folder_of = np.frombuffer(found, np.int32)
        counts = np.bincount(self._folder_of, minlength=len(numbers))
        self.listable = shared_zeros((len(numbers),), np.bool_)
        self.listable[1:] = (counts[1:] > 1) & (counts[1:] <= _MOST_LISTED)
        self._files = np.argsort(self._folder_of if self.listable.any() else [], kind="stable")
        self._ends = np.cumsum(counts)
        self.checks = Checks(len(numbers))

    def holding(self, indices: Sequence[int]) -> list[int]:
        return [folder for folder in self._folder_of[list(indices)].tolist() if self.listable[folder]]

    def files(self, folder: int) -> list[int]:
        files: list[int] = self._files[self._ends[folder - 1] : self._ends[folder]].tolist()
        return files


class _Download(NamedTuple):
    data: bytes
    version: int
    hashed: bool
    pass_count: int | None
    """A count that was reached before the version was learnt. None if it is only what the table had."""
    before: int
    """The version in the table when the download began."""


class RemoteFiles:
    """Made before the workers are forked. Its methods take the indices of URLs only."""

    def __init__(self, size: int, name: Callable[[int], str], storage: Storage) -> None:
        self.lasting = False
        """Whether a version must mean the same in the server's next run. It then needs the version at once."""
        self._name, self._storage, self._fetcher = name, storage, Fetcher(self._download)
        self._versions = shared_zeros((size,), np.uint64)  # Zero until it is first learnt.
        self._changes = shared_zeros((size,), np.uint32)
        self._hashed = shared_zeros((size,), np.bool_)
        self._checks, self._folders, self._run = Checks(size), _Folders(size, name), os.urandom(8)
        self._pass_count = 0
        self._chunk: Sequence[int] = ()

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        self._pass_count, self._chunk = max(self._pass_count, pass_count), indices
        self._look_up([index for index in indices if self._versions[index]], pass_count)

    def file_version(self, index: int) -> bytes:
        if not self.lasting:
            return self._run + bytes(self._changes[index].tobytes())
        if not self._versions[index] and self._fetcher.has_started(index):
            try:
                self._accept(index, self._fetcher.peek(index))
            except OSError:  # The read will raise it.
                return os.urandom(8)
        if not self._versions[index]:
            unknown = [i for i in self._chunk if not self._versions[i] and not self._fetcher.has_started(i)]
            self._look_up([index, *unknown], self._pass_count)
        return bytes(self._versions[index].tobytes())

    def read_ahead(self, indices: Sequence[int]) -> None:
        unknown = [i for i in indices if not self._versions[i] and not reports_version(self._name(i))]
        self._list_folders(unknown, self._pass_count)
        self._fetcher.expect(indices)

    def read(self, index: int) -> bytes:
        download = self._fetcher.get(index)
        if self._versions.item(index) not in (download.before, download.version):
            download = self._download(index)  # The bytes may be older than the version that the caller took.
        self._accept(index, download)
        return download.data

    def _download(self, index: int) -> _Download:
        url, before, pass_count = self._name(index), self._versions.item(index), self._pass_count
        if reports_version(url):
            data, entry = self._storage.fetch(url)
        elif before and not self._hashed[index]:
            return _Download(self._storage.fetch(url)[0], before, False, None, before)
        else:
            entry = None if self._hashed[index] else self._storage.entry(url)
            data = self._storage.fetch(url)[0]
        version = _version_of(entry)
        return _Download(data, version or xxhash.xxh3_64_intdigest(data), not version, pass_count, before)

    def _accept(self, index: int, download: _Download) -> None:
        if download.pass_count is not None:
            self._set_version(index, download.version, download.pass_count, download.hashed)

    def _set_version(self, index: int, version: int, pass_count: int, hashed: bool = False) -> None:
        if self._versions.item(index) not in (0, version):
            self._changes[index] += 1
        self._versions[index], self._hashed[index] = version, hashed
        self._checks.note(index, pass_count)

    def _look_up(self, indices: Sequence[int], pass_count: int) -> None:
        def check(index: int) -> None:
            self._checks.run(index, pass_count, lambda: self._look_up_one(index, pass_count))

        self._list_folders(self._checks.due(indices, pass_count), pass_count)
        list(each(check, self._checks.due(indices, pass_count), True, IN_FLIGHT))

    def _look_up_one(self, index: int, pass_count: int) -> None:
        try:
            if not self._hashed[index] and (version := _version_of(self._storage.entry(self._name(index)))):
                self._set_version(index, version, pass_count)
            else:
                self._hashed[index] = True
                self._accept(index, self._download(index))
        except OSError:  # It counts as changed, and the read that follows retries or reports the error.
            self._set_version(index, int.from_bytes(os.urandom(8)), pass_count)

    def _list_folders(self, indices: Sequence[int], pass_count: int) -> None:
        folders, deadline = self._folders, time.monotonic() + _CHUNK_LISTING_SECONDS

        def check(folder: int) -> None:
            if time.monotonic() < deadline:
                folders.checks.run(folder, pass_count, lambda: self._list(folder, pass_count))

        list(each(check, folders.checks.due(folders.holding(indices), pass_count), True, _LISTINGS_AT_ONCE))

    def _list(self, folder: int, pass_count: int) -> None:
        files, listed, began = self._folders.files(folder), {}, time.monotonic()
        with contextlib.suppress(OSError):  # Its files are then looked up one by one.
            listed = self._storage.entries(self._name(files[0]).rpartition("/")[0], _LISTING_SECONDS)
        for index in files:
            if version := _version_of(listed.get(self._name(index).rpartition("/")[2])):
                self._set_version(index, version, pass_count)
        # The folder may hold far more than the source takes from it.
        if time.monotonic() - began >= _LISTING_SECONDS or len(listed) > _PAGE * len(files):
            self._folders.listable[folder] = False


def _version_of(entry: Entry | None) -> int:
    """Zero for an entry that would not show a change."""
    if entry is None or not entry.version or entry.recent:
        return 0
    return xxhash.xxh3_64_intdigest(f"{entry.size}:{entry.version}".encode())
