"""The memory that all workers keep decoded pixels in.

- Entries are appended at `top`, and an address is never used twice.
- When it is full it keeps what it has: under a shuffle, evicting gains nothing.
- The fork server gives memory back by raising `floor`. Entries below it no longer exist.
- Readers take no lock. A worker that sees `floor` rise while it computed a chunk does so again without the cache.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np

from loader_server.runtime import machine
from loader_server.runtime.logs import log
from loader_server.runtime.shared_memory import SharedFile, shared_zeros

_TOP, _FLOOR, _LIMIT = range(3)
_ALIGNMENT = 64
_LAPS = 16
"""The address space, in multiples of the limit: how often the cache can be given back and filled again."""
_SHARE = 0.5
_RESERVE = 0.25
"""With `auto`, this share of the memory is always left free for trainers to grow into."""
_LOCK_TRIES = 2000


class MemoryCache:
    def __init__(self, setting: int | Literal["auto"]) -> None:
        self._auto = setting == "auto"
        most = int(_SHARE * machine.memory().total) if setting == "auto" else setting
        self._file = SharedFile.create("cache", most * _LAPS, mapped_writes=False)
        if (room := len(self._file.view)) < most:
            log.warning(
                "`ulimit -v`, `ulimit -f` or, on macOS, the room in TMPDIR holds the memory cache to %s bytes.",
                f"{room:,}",
            )
        self.view = self._file.view.toreadonly()
        self._state = shared_zeros((3,), np.int64).data
        self._state[_TOP] = self._state[_FLOOR] = _ALIGNMENT  # So that offset 0 can mean "absent".
        self._state[_LIMIT] = self.most = min(most, room)
        self.govern()

    @property
    def floor(self) -> int:
        return self._state[_FLOOR]

    @property
    def used(self) -> int:
        return self._state[_TOP] - self._state[_FLOOR]

    @property
    def limit(self) -> int:
        return self._state[_LIMIT]

    def has_room(self, size: int) -> bool:
        return self.used + size <= self.limit and self._state[_TOP] + size <= len(self.view)

    def append(self, *parts: bytes | memoryview) -> int:
        """Store the bytes end to end and give their offset, or 0 if there is no room."""
        size = sum(map(len, parts))
        with self._locked() as held:
            if not held or not self.has_room(size):
                return 0
            offset = self._state[_TOP]
            self._state[_TOP] = offset + size + -size % _ALIGNMENT
        try:  # A write fills fresh pages without first faulting on each and zeroing it.
            return offset if os.pwritev(self._file.descriptor, parts, offset) == size else 0
        except OSError:
            return 0

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Says whether it got the lock. It dies with its holder, but a frozen one must not stop the rest."""
        for _ in range(_LOCK_TRIES):
            try:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.sched_yield()
                continue
            try:
                yield True
            finally:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN)
            return
        yield False

    def govern(self) -> None:
        """Follow the machine's free memory. Only the fork server calls this, a few times a second."""
        if self._auto:
            self.set_limit(min(len(self.view), machine.memory().allowance(self.used, _SHARE, _RESERVE)))

    def set_limit(self, limit: int) -> None:
        self._state[_LIMIT] = limit
        # A little slack either way, so that a full cache does not churn as free memory flutters.
        if self.used > limit + limit // 32:
            floor = self.floor
            self._state[_FLOOR] = self._state[_TOP] - limit
            self._file.give_back(floor - floor % 65536, self.floor)
