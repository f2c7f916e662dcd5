"""The files of one user's disk tier, and the lock that all changes to them take.

They are in a folder of their own under `cache.dir`: the segments, the index, and the ledger of what the segments
hold. A lost or damaged ledger is made again from the segments' sizes.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import msgpack

from loader_server.cache.disk import space
from loader_server.cache.disk.direct import File, blocks
from loader_server.cache.disk.space import Ledger, Segment, Setting, Trial
from loader_server.cache.records import verified, wait_for_lock, with_checksum, write_all

VERSION = 1
INDEX = "index"

_LEDGER, _UNFINISHED = "ledger", "unfinished"
_SEGMENT = re.compile(r"[0-9a-f]{8}\.pixels")
_MAX_LEDGER = 1 << 20


def segment_name(number: int) -> str:
    return f"{number:08x}.pixels"


class Folder:
    """Its methods raise `OSError`."""

    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir / f"pixels-{VERSION}-{os.getuid()}"
        self._folder: File | None = None

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        self._folder = None
        if os.fstat(descriptor := self._opened().descriptor).st_mode & 0o077:
            os.fchmod(descriptor, 0o700)

    def open(self, name: str, flags: int) -> File:
        return File(name, flags, self._opened())

    def limit(self, setting: Setting, used: int) -> int:
        disk = os.fstatvfs(self._opened().descriptor)
        return space.limit(setting, used, disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)

    def ledger(self) -> Ledger:
        """As it is now. Without the lock, that may be out of date at once."""
        ledger, present = Ledger(), set()
        with contextlib.suppress(FileNotFoundError):
            file = self.open(_LEDGER, os.O_RDONLY)
            if data := verified(os.pread(file.descriptor, min(file.size, _MAX_LEDGER), 0)):
                segments, trial, threshold = msgpack.unpackb(data, strict_map_key=False)
                ledger = Ledger(
                    {number: Segment(*values) for number, *values in segments},
                    Trial(*trial),
                    tuple(threshold),
                )
        listed = self.open(".", os.O_RDONLY)  # Forked processes would share the position of the open one.
        for name in os.listdir(listed.descriptor):
            with contextlib.suppress(FileNotFoundError):
                if name == INDEX:
                    ledger.index_size = os.lstat(name, dir_fd=listed.descriptor).st_size
                elif _SEGMENT.fullmatch(name):
                    present.add(number := int(name[:8], 16))
                    if number not in ledger.segments:
                        stat = os.lstat(name, dir_fd=listed.descriptor)
                        ledger.segments[number] = _found(stat)
        ledger.segments = {number: each for number, each in ledger.segments.items() if number in present}
        return ledger

    @contextlib.contextmanager
    def locked(self, seconds: float) -> Iterator[Ledger]:
        """The files then follow what was done to the ledger. Raises `TimeoutError` if the lock stays taken."""
        file = self.open(_LEDGER, os.O_RDWR | os.O_CREAT)
        if not wait_for_lock(fcntl.flock, file.descriptor, seconds):
            raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock")
        try:
            ledger = self.ledger()
            before = set(ledger.segments)
            yield ledger
            for number in before - ledger.segments.keys():
                self.remove(segment_name(number))
            for number in ledger.segments.keys() - before:
                self.open(segment_name(number), os.O_WRONLY | os.O_CREAT)
            if before and not ledger.segments:
                self.remove(INDEX)
                self.remove(_UNFINISHED)
                ledger.index_size = 0
            rows = [
                (n, each.size, each.entries, each.used_at, each.saved) for n, each in ledger.segments.items()
            ]
            data = with_checksum(msgpack.packb((rows, astuple(ledger.trial), ledger.threshold)))
            write_all(file.descriptor, data, 0)
            os.ftruncate(file.descriptor, len(data))
        finally:
            # A process that was forked meanwhile shares the lock.
            fcntl.flock(file.descriptor, fcntl.LOCK_UN)

    def remove(self, name: str) -> None:
        """It is emptied, or the processes that have it open would keep its space."""
        with contextlib.suppress(FileNotFoundError):
            file = self.open(name, os.O_WRONLY)
            os.unlink(name, dir_fd=self._opened().descriptor)
            os.ftruncate(file.descriptor, 0)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[File]:
        old, new = self.open(name, os.O_WRONLY), self.open(_UNFINISHED, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        folder = self._opened()
        try:
            yield new
            os.rename(_UNFINISHED, name, src_dir_fd=folder.descriptor, dst_dir_fd=folder.descriptor)
            os.ftruncate(old.descriptor, 0)
        finally:
            self.remove(_UNFINISHED)

    def remove_tile_store(self) -> None:
        """Release 0.1.0 kept its cache in these two files."""
        with contextlib.suppress(OSError):
            old = File(str(path := self.path.with_name("tiles-1")), os.O_RDONLY | os.O_DIRECTORY)
            for name in ("records", "log"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=old.descriptor)
            path.rmdir()

    def _opened(self) -> File:
        """Every file is opened through this one, so whoever may write to `cache.dir` cannot put another there."""
        if (folder := self._folder) is None:
            folder = File(str(self.path), os.O_RDONLY | os.O_DIRECTORY)
            if os.fstat(folder.descriptor).st_uid != os.getuid():
                raise PermissionError(errno.EPERM, "it belongs to another user")
            self._folder = folder
        return folder


def _found(stat: os.stat_result) -> Segment:
    """A segment that the ledger lacks. How many entries it has is a guess, and only bounds the index."""
    return Segment(blocks(stat.st_size), stat.st_size >> 19, min(stat.st_mtime, time.time()))
