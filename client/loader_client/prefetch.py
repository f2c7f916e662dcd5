"""Keeps a few batches on order ahead of the trainer, across the end of an epoch too."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client.errors import LoaderError
from loader_client.order import Indices
from loader_client.receive.pending import Assemble, PendingBatch
from loader_client.receive.receiver import Receiver
from loader_client.steps import Step


@dataclass
class Counts:
    batches: int = 0
    samples: int = 0
    shared: int = 0
    replaced: int = 0
    waited: float = 0.0
    began: float | None = None


class Prefetch:
    """The batches of one pass. It lives on the trainer's thread."""

    def __init__(
        self, seed: int, epoch: int, order: Indices, steps: Iterator[Step], counts: Counts, *, guess: bool
    ) -> None:
        self.epoch = epoch
        self.taken = 0
        """Steps that have been handed out, or have failed."""
        self.reached = 0
        self._seed = seed
        self._order = order
        self._steps = steps
        self._counts = counts
        self._guess = guess
        self._receiver: Receiver | None = None
        self._queue: deque[tuple[Step, PendingBatch]] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def fill(self, depth: int, receiver: Receiver, assemble: Assemble) -> None:
        """Have `depth` batches on order, or all that remain."""
        again = []
        if receiver is not self._receiver:  # After a fork or a failure, what was on order never comes.
            again = [step for step, _ in self._queue]
            self._receiver, self._queue = receiver, deque()
        while again or len(self._queue) < depth:
            step = again.pop(0) if again else next(self._steps, None)
            if step is None:
                return
            positions = np.arange(step.positions.start, step.positions.stop)
            pending = PendingBatch(
                self._seed, self.epoch, self._order, positions, assemble, guess=self._guess
            )
            self._queue.append((step, pending))
            receiver.submit(pending, self._counts.waited)

    def take(self, refill: Callable[[], None]) -> tuple[Step, Any]:
        """The next batch. It leaves the queue only once it is returned, or has raised an error of its own."""
        assert self._receiver
        step, pending = self._queue[0]
        if _spent(pending):  # An interrupt came while it was being handed over.
            pending = PendingBatch(self._seed, self.epoch, self._order, pending.positions, pending.assemble)
            self._queue[0] = step, pending
            self._receiver.submit(pending, self._counts.waited)
        counts, asked = self._counts, time.monotonic()
        try:
            batch = self._receiver.take(pending)
        except Exception as error:
            if _spent(pending):
                self._advance()
            if isinstance(error, StopIteration):  # The loop would take it for the end of the epoch.
                raise LoaderError("collate_fn raised StopIteration.") from error
            raise
        finally:
            counts.waited += time.monotonic() - asked
        refill()
        counts.began = counts.began or asked
        counts.batches += 1
        counts.samples += len(step.positions)
        counts.shared += pending.shared
        counts.replaced += len(pending.replaced)
        self._advance()
        return step, batch

    def _advance(self) -> None:
        self.reached = self._queue.popleft()[0].reached
        self.taken += 1

    def confirm(self) -> None:
        """The guess was right."""
        self._guess = False
        for _, pending in self._queue:
            assert self._receiver
            self._receiver.confirm(pending)

    def cancel(self) -> None:
        while self._queue:
            assert self._receiver
            self._receiver.cancel(self._queue.pop()[1])


def _spent(pending: PendingBatch) -> bool:
    return pending.done.is_set() and pending.result is None
