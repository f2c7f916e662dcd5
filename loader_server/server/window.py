"""Finished samples that no request holds, kept for the trainers that will ask for them later.

When it is full it drops what the connected trainers will need last. Chunks that none of them needs may fill
half of it, oldest first, since those are what a trainer that starts late will ask for. That is not done for
samples in the pixel cache: computing them again costs no more than the fresh pages to keep them would.
"""

import bisect
import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from loader_server.server.state import Chunk, Group

_BOOKKEEPING_PER_KEY = 128
_BOOKKEEPING_PER_RUN = 2048
_REVIEWED_AT_ONCE = 4
_SWEEP = 32
"""Ranking every chunk is slow, so one sweep frees this fraction of the window."""


class Window:
    def __init__(self, limit: int, free: Callable[[Chunk], None]) -> None:
        self.limit = limit
        self.used = 0
        self._free = free
        self._kept: dict[Chunk, int] = {}
        self._awaited: OrderedDict[Chunk, None] = OrderedDict()
        """Kept only because a trainer was behind them, which may yet pass without asking."""

    def pin(self, chunk: Chunk) -> None:
        chunk.pins += 1
        self._take_out(chunk)

    def unpin(self, chunk: Chunk) -> None:
        """Once nothing holds a finished chunk, it is kept or dropped."""
        chunk.pins -= 1
        if chunk.pins or chunk.runs is None:
            return
        group = chunk.group
        bookkeeping = _BOOKKEEPING_PER_KEY * len(chunk.keys) + _BOOKKEEPING_PER_RUN * len(chunk.runs)
        charge = chunk.size + len(chunk.basis) + bookkeeping
        unusable = chunk.errors or chunk.outdated or not group.members
        only_if_awaited = chunk.cached or self.used + charge > self.limit // 2
        if unusable or (only_if_awaited and _distance(chunk, _cursors(group)) == math.inf):
            self.drop(chunk)
            return
        self._kept[chunk] = charge
        self.used += charge
        self._drop_passed()
        if only_if_awaited:
            self._awaited[chunk] = None
        self._sweep()

    def resize(self, limit: int) -> None:
        self.limit = limit
        self._sweep()

    def forget(self, group: Group) -> None:
        """The group's last trainer has gone."""
        for chunk in [chunk for chunk in self._kept if chunk.group is group]:
            self.drop(chunk)

    def drop(self, chunk: Chunk) -> None:
        self._take_out(chunk)
        self.unlist(chunk)
        self._free(chunk)

    @staticmethod
    def unlist(chunk: Chunk) -> None:
        """Make sure that no later request finds the chunk."""
        table = chunk.group.tables.get(chunk.epoch, {})
        if table.get(chunk.keys[0]) is chunk:
            for key in chunk.keys:
                del table[key]
            if not table:
                del chunk.group.tables[chunk.epoch]

    def _take_out(self, chunk: Chunk) -> None:
        self.used -= self._kept.pop(chunk, 0)
        self._awaited.pop(chunk, None)

    def _drop_passed(self) -> None:
        """Another rank's chunks, and those answered out of turn, seem needed only for a moment."""
        for chunk in list(islice(self._awaited, _REVIEWED_AT_ONCE)):
            if _distance(chunk, _cursors(chunk.group)) == math.inf:
                self.drop(chunk)
            else:
                self._awaited.move_to_end(chunk)

    def _sweep(self) -> None:
        if self.used <= self.limit:
            return
        cursors = {group: _cursors(group) for group in {chunk.group for chunk in self._kept}}
        ranked = sorted(
            self._kept, key=lambda c: (_distance(c, cursors[c.group]), c.group.offset(c.epoch, c.keys[0]))
        )
        while self.used > self.limit - self.limit // _SWEEP:
            self.drop(ranked.pop())


def _cursors(group: Group) -> list[int]:
    return sorted(client.cursor for client in group.members)


def _distance(chunk: Chunk, cursors: list[int]) -> float:
    """How many samples the nearest trainer behind the chunk has to go before it is through with it."""
    end = chunk.group.offset(chunk.epoch, chunk.keys[-1])
    behind = bisect.bisect_right(cursors, end)
    return end - cursors[behind - 1] if behind else math.inf
