"""Decides which server is asked for which samples. It touches no socket and reads no clock.

Each public method is an event, and `tick` returns the messages to send.

- A submitted batch is completed exactly once, with its samples or an error, unless it is cancelled.
- Whatever a lost or lagging server owed is asked for again.
- A sample that fails on one server is retried on one other before it counts as bad. Otherwise a host that has
  lost its storage would end the run, or change the stream.
"""

import itertools
import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from loader_client.errors import LoaderError, SampleError
from loader_client.order import Indices
from loader_client.receive.pending import BadSamples, PendingBatch
from loader_client.receive.spread import Lane, LatencyTracker, owners
from loader_protocol.messages import Batch, Cancel, Confirm, FromClient, Refusal
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

_MAX_REPLACEMENTS = 50


class _Task(NamedTuple):
    """Slots of a batch that are still to be filled."""

    batch: PendingBatch
    slots: Indices
    failed_at: str = ""
    """For a retry, the address of the server on which these samples failed."""
    reason: str = ""


class _InFlight(NamedTuple):
    task: _Task
    lane: Lane
    sent_at: float


class Dispatcher:
    def __init__(self) -> None:
        self.waited = 0.0
        """Seconds that the trainer has waited so far, for the servers' reports."""
        self._servers: dict[str, list[Lane]] = {}
        self._latency = LatencyTracker()
        self._ids = itertools.count()
        self._turns = itertools.count()
        self._unsent: list[_Task] = []
        self._in_flight: dict[int, _InFlight] = {}
        self._outbox: list[tuple[Lane, FromClient]] = []
        self._warned: set[str] = set()
        self._bad = BadSamples()

    def submit(self, batch: PendingBatch) -> None:
        self._unsent.append(_Task(batch, np.arange(len(batch.positions))))

    def confirm(self, batch: PendingBatch, now: float) -> None:
        batch.speculative = False
        for number, request in self._in_flight.items():
            if request.task.batch is batch:
                self._in_flight[number] = request._replace(sent_at=now)
                self._outbox.append((request.lane, Confirm(number)))

    def cancel(self, batch: PendingBatch) -> None:
        self._unsent = [task for task in self._unsent if task.batch is not batch]
        for number, request in list(self._in_flight.items()):
            if request.task.batch is batch:
                self._withdraw(number)

    def answered(self, answer: Batch, now: float) -> None:
        if answer.id not in self._in_flight:
            return
        task, lane, sent_at = self._in_flight[answer.id]
        batch, remaining = task.batch, task.slots
        if sum(run.count for run in answer.runs) != len(remaining) or any(r.count < 1 for r in answer.runs):
            raise LoaderError(f"The server at {lane.address} sent the wrong number of samples.")
        del self._in_flight[answer.id]
        batch.shared += answer.shared
        bad: dict[int, str] = {}
        for run in answer.runs:
            slots, remaining = remaining[: run.count], remaining[run.count :]
            if run.bad:
                bad[int(slots[0])] = run.bad
            else:
                if self._bad.indices and not batch.field_name:
                    self._bad.indices.difference_update(batch.indices[slots].tolist())
                batch.fill(slots, run)
        if answer.bad and len(self._servers) == 1:  # Among several, one may have lost its storage.
            self._bad.indices.update(np.frombuffer(answer.bad, "<i8", len(answer.bad) // 8).tolist())
        if bad:  # They all go in one request, since a server holds only so many.
            task = task._replace(slots=np.array([*bad]))
            if not self._retry_elsewhere(task, lane, bad[task.slots[0]]):
                self._replace_samples(task, lane, bad)
            return
        if task.failed_at:
            text = f"The server at {task.failed_at} fails where another does not: {task.reason}"
            self._warn_once(task.failed_at, text)
        if not batch.speculative:
            self._latency.answered(lane.address, now - sent_at)

    def refused(self, number: int, refusal: Refusal) -> None:
        if number not in self._in_flight:
            return
        task, lane, _ = self._in_flight.pop(number)
        if refusal.code != "sample":
            self._fail(task.batch, LoaderError(refusal.message))
        elif not self._retry_elsewhere(task, lane, refusal.message):
            self._fail(task.batch, SampleError(refusal.message))

    def tick(self, lanes: Collection[Lane], now: float) -> list[tuple[Lane, FromClient]]:
        """Given the connections that take requests now, what to send on which."""
        self._servers = {}
        for lane in lanes:
            self._servers.setdefault(lane.address, []).append(lane)
        usable = self._latency.usable(list(self._servers), now)
        for number, (task, lane, sent_at) in list(self._in_flight.items()):
            others = _without(usable, lane.address)
            needed_now = lane.address in usable and not task.batch.speculative
            if needed_now and self._latency.lags(now - sent_at, others):
                self._latency.back_off(lane.address, now)
                usable = others
            if lane not in lanes or (lane.address not in usable and _without(usable, task.failed_at)):
                self._withdraw(number)
                self._unsent.append(task)
        if usable:
            self._unsent.sort(key=lambda task: (task.batch.order.epoch, task.batch.positions[0]))
            for task in self._unsent:
                # A retry would rather wait for a lagging server than go back to where it failed.
                addresses = _without(usable, task.failed_at) or _without(self._servers, task.failed_at)
                self._send(task, addresses or usable, now)
            self._unsent = []
        outbox, self._outbox = self._outbox, []
        return [(lane, message) for lane, message in outbox if lane in lanes]

    def _retry_elsewhere(self, task: _Task, lane: Lane, reason: str) -> bool:
        """False if this was the retry, or if there is no other server."""
        if task.failed_at or not _without(self._servers, lane.address):
            return False
        self._unsent.append(task._replace(failed_at=lane.address, reason=reason))
        return True

    def _replace_samples(self, task: _Task, lane: Lane, reasons: dict[int, str]) -> None:
        batch, slots = task.batch, task.slots
        if not batch.replaceable:
            self._fail(batch, SampleError(reasons[slots[0]]))
            return
        self._bad.indices.update(batch.indices[slots].tolist())
        if excess := self._bad.excess(batch.order.indices, lane.dataset):
            self._fail(batch, SampleError(f"{reasons[slots[-1]]} {excess}"))
            return
        for slot, reason in reasons.items():
            if batch.replaced.get(slot, 0) >= _MAX_REPLACEMENTS:
                self._fail(batch, SampleError(f"{reason} No good sample was found to replace it."))
                return
            self._warn_once(reason, f"{reason} Another sample takes its place.")
            batch.replace(slot)
        self._unsent.append(_Task(batch, slots))

    def _send(self, task: _Task, addresses: list[str], now: float) -> None:
        shares = [task.slots]
        if len(addresses) > 1:
            weights = {address: self._servers[address][0].weight for address in addresses}
            chosen = owners(task.batch.indices[task.slots], weights)
            if task.failed_at:  # A retry stays whole, so that one answer tells whose fault it was.
                chosen[:] = chosen[0]
            shares = [task.slots[chosen == number] for number in range(len(addresses))]
        turn = next(self._turns)
        for address, slots in zip(addresses, shares, strict=True):
            if len(slots):
                lanes = self._servers[address]
                number, lane = next(self._ids), lanes[turn % len(lanes)]
                self._in_flight[number] = _InFlight(task._replace(slots=slots), lane, now)
                self._outbox.append((lane, task.batch.request(number, slots, self.waited)))

    def _withdraw(self, number: int) -> None:
        self._outbox.append((self._in_flight.pop(number).lane, Cancel(number)))

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            log.warning("%s", printable(text))

    def _fail(self, batch: PendingBatch, error: LoaderError) -> None:
        self.cancel(batch)
        batch.complete(error)


def _without(addresses: Collection[str], unwanted: str) -> list[str]:
    return [address for address in addresses if address != unwanted]
