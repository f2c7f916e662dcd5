"""A batch on its way, and the bad samples that have been replaced in such batches."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.order import EpochOrder, Indices
from loader_protocol.hashing import stream, word
from loader_protocol.messages import DatasetInfo, Params, Request
from loader_protocol.samples import Run

Assemble = Callable[[list[Run], Indices], Callable[[], Any]]
"""Does the heavy part of making a batch, and returns the part that belongs on the trainer's thread."""

_ALIKE_ATTEMPTS = 10


@dataclass(eq=False)
class PendingBatch:
    """The receive thread owns it from when it is submitted until `done` is set."""

    order: EpochOrder
    positions: Indices
    assemble: Assemble
    field_name: str = ""
    speculative: bool = False
    params: Params = field(default_factory=dict)
    stride: int = 1
    """How many ranks take turns at the positions of repeated samples."""
    alike: Indices | None = None
    """The positions from which to take replacements first."""
    replaceable: bool = True
    done: threading.Event = field(default_factory=threading.Event)
    result: Callable[[], Any] | Exception | None = None
    shared: int = 0
    replaced: dict[int, int] = field(default_factory=dict)
    """How often the sample in a slot has been replaced."""

    def __post_init__(self) -> None:
        self.indices = self.order.at(self.positions)
        self._missing = len(self.positions)
        self._runs: dict[int, Run] = {}

    def request(self, number: int, slots: Indices, waited: float) -> Request:
        positions, indices = (keys[slots].astype("<i8").tobytes() for keys in (self.positions, self.indices))
        seed, epoch, checksum = self.order.seed, self.order.epoch, self.order.checksum
        return Request(
            number, seed, epoch, positions, indices, self.field_name, self.speculative, waited, checksum,
            params=self.params, repeats=self.order.repeats, stride=self.stride,
        )  # fmt: skip

    def fill(self, slots: Indices, run: Run) -> None:
        """Take a run whose samples belong in these slots of the batch."""
        self._missing -= run.count
        consecutive = slots[-1] - slots[0] < run.count
        gaps = [] if consecutive else (np.flatnonzero(np.diff(slots) > 1) + 1).tolist()
        for start, stop in itertools.pairwise([0, *gaps, run.count]):
            self._runs[int(slots[start])] = run.cut(start, stop)
        if not self._missing:
            try:
                self.complete(self.assemble([self._runs[slot] for slot in sorted(self._runs)], self.indices))
            except Exception as error:
                self.complete(error)

    def replace(self, slot: int) -> None:
        """Put another sample in a slot. It comes from the same order, so never from outside `indices`."""
        attempt = self.replaced[slot] = self.replaced.get(slot, 0) + 1
        pick = stream(
            word("replace", self.order.seed, self.order.epoch, attempt), self.positions[slot : slot + 1]
        )
        if self.alike is not None and attempt <= _ALIKE_ATTEMPTS:
            pick = self.alike[pick % len(self.alike)].astype(np.uint64)
        self.indices[slot] = self.order.at(pick)[0]

    def complete(self, result: Callable[[], Any] | Exception) -> None:
        self.result = result
        self._runs = {}
        self.done.set()


class BadSamples:
    """Counts bad samples against those that the trainer uses, which may be few of the dataset's."""

    def __init__(self) -> None:
        self.indices: set[int] = set()
        self._in_use = np.zeros(0, bool)
        """Marks the samples of every order that has held a bad one."""
        self._order: Indices | None = None

    def excess(self, order: Indices, info: DatasetInfo) -> str:
        """Says so if there are more than `max_bad` allows."""
        if order is not self._order:
            if not len(self._in_use):
                self._in_use = np.zeros(info.size, bool)
            self._in_use[order], self._order = True, order
        population = int(np.count_nonzero(self._in_use))
        allowed = math.ceil(info.max_bad * population)
        if len(self.indices) > allowed:  # The server may have listed some that this trainer never uses.
            self.indices = {index for index in self.indices if 0 <= index < info.size and self._in_use[index]}
        if len(self.indices) <= allowed:
            return ""
        return (
            f"That makes {len(self.indices):,} bad samples of {population:,}, more than max_bad "
            f"({info.max_bad:g}) allows. `loader-server check` lists them."
        )
