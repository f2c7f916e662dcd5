"""Decides which worker gets a task, and when one is added or retired. It does no I/O and reads no clock.

- Trainers are sorted into three tiers by how long their tasks take. Each tier may keep `size` workers busy, so a
  trainer whose samples crawl or hang holds up only its like.
- A task with a `binding` runs in a worker that has never run a task with another. That is how a user's Dataset
  gets fresh workers for each epoch. There are always `size` unbound workers.
- A `WorkerId` is a binding that one worker has at a time. That worker counts as one of the `size`, and is kept.
"""

import bisect
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

_DEPTH = 2
"""Tasks at a worker at once: the second saves it from waiting for the server."""
_TIER_SECONDS = (0.3, 5.0)
_MEMORY_SECONDS = 120.0
"""How long a trainer's tier is remembered after its last task."""
_BOUND_IDLE_SECONDS = 1.0
_SURPLUS_IDLE_SECONDS = 5.0
_BOUND_PER_WORKER, _FEWEST_BOUND = 4, 16


@dataclass(frozen=True)
class WorkerId:
    number: int


@dataclass(eq=False)
class Assignment:
    task: object
    trainer: str
    on_done: Callable[[Any], None]
    on_lost: Callable[[str, float], None]
    """Gets "crashed" or "hung" and the seconds spent if its worker was lost at this task, and else "" and 0."""
    on_stuck: Callable[[], None] | None = None
    """Called once if it waits behind another trainer's slow task. `on_done` or `on_lost` still follows."""
    binding: Hashable = None


@dataclass(eq=False)
class Worker:
    pid: int = 0
    work: deque[Assignment] = field(default_factory=deque)
    binding: Hashable = None
    waited: float = 0.0
    """Seconds since its last answer, or since it went from idle to busy."""
    killed: bool = False


class Balancer:
    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: list[Worker] = []
        """The most recently assigned last."""
        self._tiers: dict[str, tuple[int, float]] = {}
        """For each trainer that is above the first tier, its tier and the seconds left to remember it."""

    @property
    def missing(self) -> int:
        return self.size - sum(isinstance(worker.binding, WorkerId | None) for worker in self.workers)

    def add(self) -> Worker:
        worker = Worker()
        self.workers.insert(0, worker)
        return worker

    def tier(self, trainer: str) -> int:
        return self._tiers[trainer][0] if trainer in self._tiers else 0

    def room(self, trainer: str, binding: Hashable) -> int:
        """Over how many workers this trainer's next task may be spread now."""
        if isinstance(binding, WorkerId):  # No other worker could take it, so it may as well queue there.
            return 1
        busy = self._busy(trainer)
        if len(busy) < self.size:
            return self.size - len(busy)
        return int(any(len(w.work) < _DEPTH and w.binding == binding and not w.killed for w in busy))

    def choose(self, assignment: Assignment) -> Worker | None:
        """None if it takes a new worker."""
        binding, busy = assignment.binding, self._busy(assignment.trainer)
        fitting = [w for w in reversed(self.workers) if w.binding == binding and not w.killed]
        if isinstance(binding, WorkerId) and fitting:
            return fitting[0]
        if len(busy) >= self.size and (queues := [w for w in busy if w in fitting]):
            return min(queues, key=lambda worker: len(worker.work))
        unbound = (w for w in self.workers if w.binding is None and not w.killed)
        return next((worker for worker in (*fitting, *unbound) if not worker.work), None)

    def assign(self, worker: Worker, assignment: Assignment) -> None:
        if not worker.work:
            worker.waited = 0.0
        worker.binding = assignment.binding
        worker.work.append(assignment)
        self.workers.remove(worker)
        self.workers.append(worker)

    def answered(self, worker: Worker) -> Assignment:
        assignment = worker.work.popleft()
        if self._tiers or worker.waited > _TIER_SECONDS[0]:
            others = (w.waited for w in self.workers if w.work and w.work[0].trainer == assignment.trainer)
            self._rank(assignment.trainer, max([worker.waited, *others]), may_fall=True)
        worker.waited = 0.0
        return assignment

    def tick(self, elapsed: float) -> list[Assignment]:
        """Let time pass. Gives the tasks that have just got stuck behind a slower trainer's."""
        self._tiers = {name: (tier, left - elapsed) for name, (tier, left) in self._tiers.items() if left > 0}
        stuck = []
        for worker in self.workers:
            worker.waited += elapsed
            if worker.work and worker.waited > _TIER_SECONDS[0]:
                tier = self._rank(worker.work[0].trainer, worker.waited, may_fall=False)
                stuck += [each for each in worker.work if each.on_stuck and self.tier(each.trainer) < tier]
        return stuck

    def surplus(self, wanted: Collection[Hashable]) -> list[Worker]:
        """The idle workers to retire, given the bindings that trainers are still using."""
        idle = [w for w in self.workers if w.pid and not w.work and not isinstance(w.binding, WorkerId)]
        unbound = [w for w in idle if w.binding is None and w.waited > _SURPLUS_IDLE_SECONDS]
        bound = sorted((w for w in idle if w.binding is not None), key=lambda w: w.binding in wanted)
        over = max(0, len(bound) - max(_FEWEST_BOUND, _BOUND_PER_WORKER * self.size))
        unused = [w for w in bound[over:] if w.binding not in wanted and w.waited > _BOUND_IDLE_SECONDS]
        return [*unbound[: max(0, -self.missing)], *bound[:over], *unused]

    def _busy(self, trainer: str) -> list[Worker]:
        """The workers that are busy for this trainer's tier."""
        tier = self.tier(trainer)
        return [w for w in self.workers if w.work and self.tier(w.work[0].trainer) == tier]

    def _rank(self, trainer: str, seconds: float, may_fall: bool) -> int:
        tier = max(bisect.bisect(_TIER_SECONDS, seconds), 0 if may_fall else self.tier(trainer))
        self._tiers[trainer] = tier, _MEMORY_SECONDS
        if not tier:
            del self._tiers[trainer]
        return tier
