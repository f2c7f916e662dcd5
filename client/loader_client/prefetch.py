"""Prefetches a few batches ahead of the trainer, across the end of an epoch too."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loader_client.cursor import Position
from loader_client.errors import LoaderError
from loader_client.order import EpochOrder
from loader_client.receive.pending import Assemble, PendingBatch
from loader_client.receive.receiver import Receiver
from loader_client.sharding import Step


@dataclass
class Counts:
    batches: int = 0
    samples: int = 0
    shared: int = 0
    replaced: int = 0
    waited: float = 0.0
    first_asked: float | None = None


@dataclass(eq=False)
class Prefetch:
    """The batches of one pass. It lives on the trainer's thread."""

    order: EpochOrder
    start: Position
    _steps: Iterator[Step]
    _stride: int
    _receiver: Receiver
    _counts: Counts
    _speculative: bool
    _queue: deque[tuple[Step, PendingBatch]] = field(default_factory=deque)
    taken: int = 0
    """Steps that have been handed out, or have failed."""
    _latest: Step | None = None

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def reached(self) -> Position:
        if (step := self._latest) is None:
            return self.start
        return self.start._replace(samples=step.reached, complete=step.last, by_bucket=step.by_bucket)

    def fill(self, depth: int, receiver: Receiver, assemble: Assemble) -> None:
        """Have `depth` batches prefetched, or all that remain."""
        resubmit = []
        if receiver is not self._receiver:  # After a fork or a failure, what was requested never comes.
            resubmit = [step for step, _ in self._queue]
            self._receiver, self._queue = receiver, deque()
        while resubmit or len(self._queue) < depth:
            step = resubmit.pop(0) if resubmit else next(self._steps, None)
            if step is None:
                return
            batch = self._pending(step, assemble)
            self._queue.append((step, batch))
            receiver.submit(batch, self._counts.waited)

    def take(self, refill: Callable[[], None]) -> Any:
        """The next batch. It leaves the queue only once it is returned, or has raised an error of its own."""
        step, batch = self._queue[0]
        if _consumed(batch):  # An interrupt came while it was being handed over.
            batch = self._pending(step, batch.assemble)
            self._queue[0] = step, batch
            self._receiver.submit(batch, self._counts.waited)
        counts, asked = self._counts, time.monotonic()
        try:
            result = self._receiver.take(batch)
        except Exception as error:
            if _consumed(batch):
                self._advance()
            if isinstance(error, StopIteration):  # The loop would take it for the end of the epoch.
                raise LoaderError("collate_fn raised StopIteration.") from error
            raise
        finally:
            counts.waited += time.monotonic() - asked
        refill()
        counts.first_asked = counts.first_asked or asked
        counts.batches += 1
        counts.samples += len(step.positions)
        counts.shared += batch.shared
        counts.replaced += len(batch.replaced)
        self._advance()
        return result

    def _pending(self, step: Step, assemble: Assemble) -> PendingBatch:
        params = self.start.params | (step.params or {})
        return PendingBatch(
            self.order, step.positions, assemble, "", self._speculative, params, self._stride, step.alike
        )

    def _advance(self) -> None:
        self._latest = self._queue.popleft()[0]
        self.taken += 1

    def confirm(self) -> None:
        """The speculative batches are needed after all."""
        self._speculative = False
        for _, batch in self._queue:
            self._receiver.confirm(batch)

    def cancel(self) -> None:
        while self._queue:
            self._receiver.cancel(self._queue.pop()[1])


def _consumed(batch: PendingBatch) -> bool:
    return batch.done.is_set() and batch.result is None
