"""Tells the entries of the memory cache that are in use from those that only take up room.

Age cannot: under a shuffle an entry waits up to two epochs for its next use, and an epoch may take a day. So an
entry is out of use if

- the server that used it last is gone, or
- nobody has used it during a whole *round* of a server that finds the cache full. A round ends when the keys
  that were turned away have come back often enough to show that an entire epoch has passed.

Every write here is one word, and a lost one costs at most a decode, so nothing takes a lock.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

SEATS = 256
"""How many servers can share a cache."""
_SPOTS = 32
"""Use is recorded for this many parts of each block."""
_SAMPLED_KEYS = 64
_VISITS = 2.5
"""Two visits of a key may be the end of one epoch and the start of the next. Three span an epoch."""
_SAME_VISIT_MS = 1000
"""Repeated augmentation and several crops ask for an image many times in one go."""
_COUNT = 1
_JOINED, _REFUSALS = range(2)

Carve = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
"""Gives the next array of the shared header."""


def _now() -> int:
    return time.monotonic_ns() // 1_000_000


class Usage:
    def __init__(self, carve: Carve, blocks: int, block_size: int, seat: int) -> None:
        self._seat, self._spot_size = seat, block_size // _SPOTS
        self._stamps = carve((blocks, _SPOTS), np.int64)
        """When an entry that starts there was last used, and from which seat. 0 where none starts."""
        self._flat = self._stamps.reshape(-1)
        self._seats = carve((SEATS, 2), np.int64)
        self._refused = carve((SEATS, _SAMPLED_KEYS, 3), np.int64)
        """A key, its visits and the time of the last. Each slot keeps its least key, which makes a fair sample."""
        self._round_began = self._horizon = self._refusals = 0

    def join(self, seat: int) -> None:
        self._seat = seat
        self._seats[seat] = _now(), 0
        self._refused[seat] = 0

    def touch(self, offsets: int | NDArray[np.int64]) -> None:
        self._flat[offsets // self._spot_size] = _now() * SEATS + self._seat

    def forget(self, blocks: slice) -> None:
        self._stamps[blocks] = 0

    def refuse(self, key: int) -> None:
        """Note that there was no room for the entry with this 64-bit hash."""
        self._seats[self._seat, _REFUSALS] += 1
        rank, slot = divmod(key, _SAMPLED_KEYS)
        row, now = self._refused[self._seat, slot], _now()
        sampled, count, last = row.tolist()
        if not count or rank < sampled:
            row[:] = rank, 1, now
        elif rank == sampled and now - last >= _SAME_VISIT_MS:
            row[:] = rank, count + 1, now

    def wants_room(self) -> bool:
        """Whether this server was refused since the last call. Only its governor calls, which keeps the rounds."""
        before, self._refusals = self._refusals, int(self._seats[self._seat, _REFUSALS])
        if before == self._refusals:
            return False
        sample = self._refused[self._seat]
        counts = sample[:, _COUNT]
        self._round_began = self._round_began or _now()
        if counts.any() and counts.sum() >= _VISITS * np.count_nonzero(counts):
            self._horizon, self._round_began = self._round_began, 0
            sample[:] = 0
        return True

    def census(self, is_living: Callable[[int], bool]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each block, how many of its spots have an entry in use, and how many one that is not."""
        since = np.full(SEATS, np.iinfo(np.int64).max)
        living = list(filter(is_living, np.flatnonzero(self._seats[:, _JOINED]).tolist()))
        since[living] = np.maximum(self._seats[living, _JOINED], self._horizon)
        times, seats = np.divmod(self._stamps, SEATS)
        in_use = times >= since[seats]
        return in_use.sum(1), (~in_use & (times != 0)).sum(1)
