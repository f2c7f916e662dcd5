"""New trainers wait here while a worker checks their dataset for edits, which is too slow for the loop."""

from collections.abc import Callable

from loader_protocol.messages import Hello, Refusal
from loader_server.pipeline.results import Inspected
from loader_server.runtime.logs import log
from loader_server.server.sockets import Peer
from loader_server.workers.balancer import Assignment
from loader_server.workers.messages import Inspect
from loader_server.workers.pool import Pool

_MAX_WAITING = 4096


class Handshakes:
    """One check runs at a time, and answers all who were waiting for that dataset when it began."""

    def __init__(self, pool: Pool, answer: Callable[[Peer, Hello, str, Inspected], None]) -> None:
        self._pool = pool
        self._answer = answer
        self._waiting: dict[Peer, tuple[Hello, str]] = {}
        self._checking: dict[Peer, tuple[Hello, str]] = {}
        self._running: Assignment | None = None
        self._warnings: dict[str, str] = {}

    def add(self, peer: Peer, hello: Hello, dataset: str) -> Refusal | None:
        if len(self._waiting) >= _MAX_WAITING:
            return Refusal("wait", "too many trainers are connecting at once")
        self._waiting[peer] = hello, dataset
        return None

    def discard(self, peer: Peer) -> None:
        self._waiting.pop(peer, None)
        self._checking.pop(peer, None)

    def hand_out(self) -> None:
        if self._running or not self._waiting or not self._pool.built:
            return
        _, dataset = next(iter(self._waiting.values()))
        peers = [peer for peer, (_, name) in self._waiting.items() if name == dataset]
        self._checking = {peer: self._waiting.pop(peer) for peer in peers}

        def end(found: object = None, seconds: float = 0.0) -> None:
            if self._running is assignment:
                self._end(dataset, found if isinstance(found, Inspected) else None)

        self._running = assignment = Assignment(Inspect(dataset), "", end, end, end)
        self._pool.assign(assignment)

    def _end(self, dataset: str, found: Inspected | None) -> None:
        checked, self._checking, self._running = self._checking, {}, None
        if found is None:  # Its worker was lost or held up.
            self._waiting = checked | self._waiting
            return
        if found.warning and found.warning != self._warnings.get(dataset):
            self._warnings[dataset] = found.warning
            log.warning("%s", found.warning)
        for peer, (hello, _) in checked.items():
            self._answer(peer, hello, dataset, found)
