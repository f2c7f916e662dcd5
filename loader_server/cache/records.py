"""Checksummed records, in files that several processes write and that none may trust."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from typing import TypeVar

import xxhash

Data = TypeVar("Data", bytes, memoryview)

_CHECKSUM_BYTES = 8


def with_checksum(data: bytes, key: int = 0) -> bytes:
    """The checksum also covers the 64-bit `key`, so that a record for something else counts as damaged."""
    return _checksum(data, key) + data


def verified(record: Data, key: int = 0) -> Data | None:
    """The record's data, or None if it is damaged."""
    data = record[_CHECKSUM_BYTES:]
    return data if record[:_CHECKSUM_BYTES] == _checksum(data, key) else None


def _checksum(data: bytes | memoryview, key: int) -> bytes:
    return xxhash.xxh3_64_intdigest(data, key).to_bytes(_CHECKSUM_BYTES, "little")


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def wait_for_lock(lock: Callable[[int, int], object], descriptor: int, seconds: float) -> bool:
    """Whether `fcntl.flock` or `fcntl.lockf` got the file in time. A frozen holder must not stop the others."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError, PermissionError):
            lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(min(seconds / 1000, 0.1))
