"""Which tasks may share a worker, for a dataset that can change the worker that it runs in.

A DataLoader starts fresh workers for each pass, and Datasets rely on that: they edit records in place, and leak.
So such a worker serves one order of one epoch, and computes no position of it twice.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loader_server.server.state import Chunk, Client, Job
from loader_server.workers.balancer import WorkerId
from loader_server.workers.messages import INDEX_BITS

_PERSISTENT = "persistent"
_FEWEST_COUNTERS = 1 << 16


class _Pass(NamedTuple):
    identity: str
    seed: int
    epoch: int
    order: int


class Bindings:
    def __init__(self) -> None:
        self._rounds: dict[_Pass, NDArray[np.uint16]] = {}
        """For each position, the first round of workers that has not computed it."""
        self._latest: dict[Client, Hashable] = {}

    @property
    def wanted(self) -> set[Hashable]:
        return {_PERSISTENT, *self._latest.values()}

    def of_job(self, job: Job) -> Hashable:
        """That of the job's next sample."""
        return self._bind(job, job.keys[job.planned : job.planned + 1], None)

    def of_chunk(self, chunk: Chunk) -> Hashable:
        """Also notes that the chunk is being computed."""
        return self._bind(chunk, chunk.keys, chunk.payer)

    def forget(self, clients: Collection[Client], in_use: Collection[Hashable]) -> None:
        """Keep only what concerns these clients, and workers with these bindings."""
        self._latest = {client: self._latest[client] for client in clients if client in self._latest}
        passes = {binding[0] for binding in in_use if isinstance(binding, tuple)}
        self._rounds = {this: rounds for this, rounds in self._rounds.items() if this in passes}

    def _bind(self, work: Job | Chunk, keys: list[int], computed_for: Client | None) -> Hashable:
        group, summary = work.group, work.group.summary
        if work.fetch:
            return WorkerId(work.fetch.worker)
        if not summary.has_state or group.field_name:
            return None
        if summary.persistent:
            return _PERSISTENT
        this = _Pass(summary.identity, group.seed, work.epoch, work.order)
        if this not in self._rounds:
            self._rounds[this] = np.zeros(max(summary.info.size, _FEWEST_COUNTERS), np.uint16)
        # A sampler may give more positions than there are samples. Sharing a counter only costs fresh workers.
        rounds = self._rounds[this]
        positions = (np.array(keys) >> INDEX_BITS) % len(rounds)
        number = int(rounds[positions].max())
        if computed_for:
            rounds[positions] = (number + 1) % 2**16
            self._latest[computed_for] = this, number
        return this, number
