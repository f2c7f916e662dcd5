"""The trainer's connection to a DataLoader's server. It has no thread: ZeroMQ's receives in the background.

A request is kept until it is answered. So whatever goes wrong, there is one cure: start another server, give it
the generators' states that came with the last answers, and ask again.
"""

import os
import socket
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import zmq
from torch._utils import ExceptionWrapper

from loader_client.errors import LoaderError, SampleError
from loader_protocol.dealer import Dealer
from loader_protocol.messages import MAX_INDEX, MAX_PENDING, Batch, Bye, Fetch, Hello, Refusal, Request
from loader_protocol.report import Profile, profile_stats
from loader_server.dataloader.pickling import dumps
from loader_server.dataloader.server import Server
from loader_server.dataloader.totals import Totals
from loader_server.dataloader.worker import HEADER, Answer, Work
from loader_server.runtime.logs import log
from loader_server.server.loop import lane_count
from loader_server.server.profiles import ANNOUNCE_AFTER, ProfileTotals

_MOST_SENT = MAX_PENDING // 4
_MOST_LOSSES = 4
_announced: set[str] = set()
"""The classes of Dataset whose line on what was sped up has been logged."""


class _Asked(NamedTuple):
    request: Request
    worker: int
    number: int | None
    """torch's number for the batch. None for a message that begins a pass."""


class Connection:
    def __init__(self, work: Work, forks: bool, totals: Totals) -> None:
        self.work = work
        self.unanswered: dict[int, _Asked] = {}
        self._forks, self._totals = forks, totals
        self._server: Server | None = None
        self._lanes: list[Dealer] = []
        self._close: Callable[[], object] = lambda: None
        self._unsent: deque[_Asked] = deque()
        self._sound = False
        """False while the sockets and this object may disagree, so that it stays so if Ctrl-C comes then."""
        self._requests = self._position = self._epoch = self._losses = 0
        self._steps: Counter[int] = Counter()
        self._exhausted: set[int] = set()
        self._profiled: dict[str, float] = {}
        """What this server has added to the totals of the profile."""

    def open(self) -> None:
        self._sound = False
        self.close()
        work, totals = self.work, self._totals
        profile, self._profiled = ProfileTotals(work.name, work.size), {}
        profile.resume(totals.answers, totals.worker_seconds)
        self._server = server = Server(work, self._forks, profile, quiet=work.name in _announced)
        context, self._lanes = zmq.Context(lane_count(len(work.loops))), []
        # Held from outside: in a cycle of garbage, the context might go first and wait for its sockets for ever.
        self._close = weakref.finalize(self, _close, server, context, self._lanes)
        hello = Hello(None, f"{socket.gethostname()}:{os.getpid()}", returning=True, secret=server.secret)
        for number in range(lane_count(len(self.work.loops))):
            lane = Dealer(context)
            self._lanes.append(lane)
            lane.socket.sndhwm = lane.socket.rcvhwm = lane.socket.linger = 0
            lane.socket.affinity = 1 << number
            lane.connect(server.address, None)
            lane.send(hello)
        self._unsent = deque(self.unanswered.values())
        self._send_unsent()
        self._sound = True

    def begin_pass(self) -> None:
        self._epoch, self._position = self._totals.passes, 0
        self._totals.passes += 1
        self._steps.clear()
        self._exhausted.clear()

    def send(self, worker: int, message: Any, samples: int) -> None:
        fetch = Fetch(worker, HEADER.pack(worker, self._steps[worker]) + dumps(message), samples)
        position = (self._position % MAX_INDEX).to_bytes(8, "little")
        request = Request(
            self._requests, 0, self._epoch, position, bytes(8), waited=self._totals.waited, fetch=fetch
        )
        asked = _Asked(request, worker, message[0] if isinstance(message, tuple) else None)
        usable, self._sound = self._usable, False
        self._requests += 1
        self._position += max(1, samples)
        self._steps[worker] += 1
        self.unanswered[request.id] = asked
        self._unsent.append(asked)
        if usable:
            self._send_unsent()
            self._sound = True

    def receive(self, seconds: float, arrive: Callable[[Answer], None]) -> None:
        """Pass on the answers that have come, after waiting at most `seconds` for the first."""
        if not self._usable:
            self.open()
        assert self._server
        watched = [(lane.socket, zmq.POLLIN) for lane in self._lanes]
        ready = dict(zmq.zmq_poll(watched, int(1000 * seconds)))
        self._sound, known = False, True
        for lane in self._lanes:
            while lane.socket in ready and int(lane.socket.get(zmq.EVENTS)) & zmq.POLLIN:
                match lane.receive():
                    case Batch() as batch:
                        self._answered(batch, arrive)
                    case Refusal(id=int(number), message=text):
                        self._refused(self.unanswered.pop(number), text, arrive)
                    case Refusal():  # The trainer was frozen for so long that the server has forgotten it.
                        known = False
        self._send_unsent()
        if not known or (seconds and not ready and self._server.has_ended):
            self._losses += 1
            if self._losses >= _MOST_LOSSES:
                raise LoaderError(
                    f"The DataLoader's server ended {self._losses} times in a row without giving a batch. The "
                    "log above may show why; if it shows nothing, the system may be out of memory."
                )
            log.warning("The DataLoader's server has ended. Starting another.")
        else:
            self._sound = True

    def close(self) -> None:
        self._server = None
        self._close()

    @property
    def _usable(self) -> bool:
        return (
            self._sound
            and self._server is not None
            and self._server.is_ours
            and not self._lanes[0].socket.closed
        )

    def _send_unsent(self) -> None:
        """A worker's requests all take one lane, which keeps them in order."""
        while self._unsent and len(self.unanswered) - len(self._unsent) < _MOST_SENT:
            asked = self._unsent.popleft()
            self._lanes[asked.worker % len(self._lanes)].send(asked.request)

    def _answered(self, batch: Batch, arrive: Callable[[Answer], None]) -> None:
        worker, answer = self.unanswered[batch.id].worker, Answer.of(batch.runs[0])
        if answer.pickled and worker not in self._exhausted:
            arrive(answer)
        del self.unanswered[batch.id]
        self.work.states[worker], self._losses = answer.state, 0
        if answer.exhausted:
            self._exhausted.add(worker)
        self._totals.counts["cache_hits"] += answer.hits
        self._totals.counts["cache_misses"] += answer.misses
        self._totals.answers += 1
        if batch.profile:
            self._add_profile(batch.profile)

    def _add_profile(self, profile: Profile) -> None:
        totals, before, self._profiled = self._totals, self._profiled, profile_stats([profile])
        for name, value in self._profiled.items():
            totals.profile[name] += value - before.get(name, 0)
        totals.worker_seconds = profile.seconds or totals.worker_seconds
        if profile.seconds and self._position >= min(self.work.size, ANNOUNCE_AFTER):
            _announced.add(self.work.name)

    def _refused(self, asked: _Asked, text: str, arrive: Callable[[Answer], None]) -> None:
        """It is raised in the batch's turn, and the pass can go on."""
        if asked.number is None:
            raise SampleError(text)
        if asked.worker not in self._exhausted:
            where = f"in DataLoader worker process {asked.worker}"
            error = ExceptionWrapper((SampleError, SampleError(text), None), where)  # type: ignore[no-untyped-call]
            arrive(Answer(None, dumps((asked.number, error)), []))


def _close(server: Server, context: zmq.Context[zmq.Socket[bytes]], lanes: list[Dealer]) -> None:
    if server.is_ours:
        server.ask_to_stop()
        for lane in lanes:
            lane.send(Bye())  # It wakes the server's loop.
        try:
            server.close()
        finally:
            for lane in lanes:
                lane.close()
            context.destroy(linger=0)
