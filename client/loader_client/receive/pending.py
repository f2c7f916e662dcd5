"""One batch on its way."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.order import Indices
from loader_protocol.hashing import stream, word
from loader_protocol.samples import Run

Assemble = Callable[[list[Run], Indices], Callable[[], Any]]
"""Does the heavy part of making a batch, and returns the part that belongs on the trainer's thread."""


@dataclass(eq=False)
class PendingBatch:
    """The receive thread owns a ticket from when it is submitted until `done` is set."""

    seed: int
    epoch: int
    order: Indices
    positions: Indices
    assemble: Assemble
    field_name: str = ""
    guess: bool = False
    done: threading.Event = field(default_factory=threading.Event)
    result: Callable[[], Any] | Exception | None = None
    shared: int = 0
    replaced: dict[int, int] = field(default_factory=dict)
    """How often the sample in a slot has been replaced."""

    def __post_init__(self) -> None:
        self.indices = self.order[self.positions % len(self.order)]
        self._missing = len(self.positions)
        self._runs: dict[int, Run] = {}

    def fill(self, slots: Indices, run: Run) -> None:
        """Take a run whose samples belong in these slots of the batch."""
        self._missing -= run.count
        start = 0
        if slots[-1] - slots[0] >= run.count:
            for stop in (np.flatnonzero(np.diff(slots) > 1) + 1).tolist():
                self._runs[int(slots[start])] = run.cut(start, stop)
                start = stop
        self._runs[int(slots[start])] = run.cut(start, run.count)
        if not self._missing:
            try:
                self.settle(self.assemble([self._runs[slot] for slot in sorted(self._runs)], self.indices))
            except Exception as error:
                self.settle(error)

    def replace(self, slot: int) -> None:
        """Put another sample in a slot. It comes from the same order, so never from outside `indices`."""
        attempt = self.replaced[slot] = self.replaced.get(slot, 0) + 1
        pick = stream(word("replace", self.seed, self.epoch, attempt), self.positions[slot : slot + 1])
        self.indices[slot] = self.order[int(pick[0]) % len(self.order)]

    def settle(self, result: Callable[[], Any] | Exception) -> None:
        self.result = result
        self._runs = {}
        self.done.set()
