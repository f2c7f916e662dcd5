"""Keeps a few batches on order ahead of the trainer, across the end of an epoch too."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client.order import Indices
from loader_client.receive.receiver import Receiver
from loader_client.receive.ticket import Assemble, Ticket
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
        self._seed = seed
        self._order = order
        self._steps = steps
        self._counts = counts
        self._guess = guess
        self._receiver: Receiver | None = None
        self._queue: deque[tuple[Step, Ticket]] = deque()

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
            ticket = Ticket(self._seed, self.epoch, self._order, positions, assemble, guess=self._guess)
            self._queue.append((step, ticket))
            receiver.submit(ticket, self._counts.waited)

    def take(self, refill: Callable[[], None]) -> tuple[Step, Any]:
        assert self._receiver
        step, ticket = self._queue[0]
        counts, asked = self._counts, time.monotonic()
        batch = self._receiver.take(ticket)
        counts.waited += time.monotonic() - asked
        counts.began = counts.began or asked
        counts.batches += 1
        counts.samples += len(step.positions)
        counts.shared += ticket.shared
        counts.replaced += len(ticket.replaced)
        self._queue.popleft()
        refill()
        return step, batch

    def confirm(self) -> None:
        """The guess was right."""
        self._guess = False
        for _, ticket in self._queue:
            assert self._receiver
            self._receiver.confirm(ticket)

    def cancel(self) -> None:
        while self._queue:
            assert self._receiver
            self._receiver.cancel(self._queue.pop()[1])
