"""Which files the user's code read to make some samples, and so whether those samples are still current."""

import contextlib
import os
from collections.abc import Iterator

from loader_server.runtime.inputs import opens
from loader_server.runtime.inputs.recorder import is_data
from loader_server.runtime.inputs.records import Version, file_version

_OWN_READS = 1024
"""Bytes that asking for the count of bytes adds to it."""
_unread = _discounted = 0


def note_unread(count: int) -> None:
    """These bytes of an opened file came from a cache. Else they would hide as many that C code read unseen."""
    global _unread
    _unread += max(0, count)


def discount(size: int) -> None:
    """The cache has read this many bytes, which say nothing of the user's code."""
    global _discounted
    _discounted += size


class Reads:
    def __init__(self) -> None:
        self.latest = ""
        self._versions: dict[str, Version] = {}
        self._complete = False

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Code in C opens files unseen. That shows as more bytes read than the known files hold."""
        known = _OWN_READS + _unread

        def hear(path: str, use: opens.Use) -> None:
            nonlocal known
            if use != "write":
                version = file_version(path)
                known += max(0, version[0])
                if is_data(path):
                    self._versions.setdefault(path, version)
                    self.latest = path

        before = _bytes_read()
        with opens.listening(hear):
            yield
        self._complete = before is not None and (_bytes_read() or 0) - before <= known - _unread

    def are_current(self) -> bool:
        return self._complete and all(file_version(path) == then for path, then in self._versions.items())


def _bytes_read() -> int | None:
    """psutil would take ten times as long, twice for each chunk."""
    try:
        descriptor = os.open("/proc/self/io", os.O_RDONLY)
    except OSError:  # macOS does not count them.
        return None
    try:
        return int(os.read(descriptor, 256).split()[1]) - _discounted
    finally:
        os.close(descriptor)
