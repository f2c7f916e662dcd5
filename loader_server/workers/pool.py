"""The server's side of the fork server and the workers: starts them, feeds them, and replaces them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Collection, Hashable
from typing import Protocol

from loader_server.config.model import Config
from loader_server.runtime.logs import log
from loader_server.workers.channel import Channel
from loader_server.workers.messages import Build, BuildFailed, Built, CacheUse, Forked
from loader_server.workers.roster import Assignment, Roster, Worker

_REBUILD_SECONDS = 2.0
_LONGEST_TICK = 1.0
_DYING_SECONDS = 2.0
"""A killed process that outlasts this is stuck in the kernel, on dead storage, and runs no more code."""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # glibc would hand image-sized blocks back to the system, and pay a page fault for every 4 kB of the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Events(Protocol):
    def built(self, built: Built) -> None: ...

    def build_failed(self, message: str) -> None: ...


class Pool:
    def __init__(self, config: Config, size: int, arena_descriptor: int, events: Events) -> None:
        self.roster = Roster(size)
        self.restarts = 0
        self.built = False
        """Whether it takes tasks."""
        self.cache = CacheUse(0, 0)
        self.channels: dict[int, Channel] = {}
        """What the server must poll, by descriptor."""
        self._config = config
        self._arena_descriptor = arena_descriptor
        self._events = events
        self._workers: dict[int, Worker] = {}
        self._descriptors: dict[Worker, int] = {}
        self._unborn: deque[tuple[Worker, socket.socket]] = deque()
        """With the end that is on its way to each. macOS can lose a descriptor that is closed in flight."""
        self._fork_server: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._record = b""
        self._rest = 0.0

    @property
    def pids(self) -> list[int]:
        """Of the workers that were used last."""
        started = [worker.pid for worker in self.roster.workers if worker.pid]
        return sorted(started[-self.roster.size :])

    def assign(self, assignment: Assignment) -> None:
        worker = self.roster.choose(assignment) or self._start_worker()
        self.roster.assign(worker, assignment)
        self.channels[self._descriptors[worker]].send(assignment.task)

    def read(self, descriptor: int) -> None:
        channel, worker = self.channels.get(descriptor), self._workers.get(descriptor)
        if channel is None:  # It was closed since the poll.
            return
        channel.flush()
        try:
            messages = channel.receive()
        except EOFError:
            self._worker_died(worker) if worker else self._fork_server_died()
            return
        for message in messages:
            match message:
                case _ if worker:
                    self.roster.answered(worker).on_done(message)
                case Forked(pid):
                    born, theirs = self._unborn.popleft()
                    theirs.close()
                    born.pid, born.waited = pid, 0.0
                case CacheUse():
                    self.cache = message
                case Built():
                    self.built, self._record = True, self._record or message.record
                    self._events.built(message)
                case BuildFailed(text):
                    self._rest = _REBUILD_SECONDS
                    self._events.build_failed(text)

    def tick(self, elapsed: float) -> None:
        elapsed = min(elapsed, _LONGEST_TICK)  # If the whole server was suspended, nobody has hung.
        self._rest -= elapsed
        for assignment in self.roster.tick(elapsed):
            on_stuck, assignment.on_stuck = assignment.on_stuck, None
            assert on_stuck
            on_stuck()
        if self._fork_server is None and self._rest <= 0 and not self._workers:
            self._start_fork_server()
        for _ in range(self.roster.missing if self.built else 0):
            self._start_worker()
        for worker in list(self.roster.workers):
            if worker.killed:
                if worker.waited > self._config.settings.sample_timeout + _DYING_SECONDS:
                    self._worker_died(worker)
            elif (worker.work or not worker.pid) and worker.waited > self._config.settings.sample_timeout:
                self._kill_hung(worker)

    def retire_surplus(self, wanted: Collection[Hashable]) -> None:
        """An idle worker ends by itself when its channel closes."""
        for worker in self.roster.surplus(wanted):
            self._forget(worker)

    def close(self) -> None:
        if self._fork_server:
            self._kill_group()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fork_server[0].wait(_DYING_SECONDS)
        for end in (*(each.socket for each in self.channels.values()), *(end for _, end in self._unborn)):
            end.close()

    def _pair(self) -> tuple[Channel, socket.socket]:
        ours, theirs = socket.socketpair()
        channel = self.channels[ours.fileno()] = Channel(ours, blocking=False)
        return channel, theirs

    def _start_fork_server(self) -> None:
        channel, theirs = self._pair()
        with theirs:
            passed = (theirs.fileno(), self._arena_descriptor)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "loader_server.workers.fork_server",
                    *map(str, (os.getpid(), *passed)),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env={**os.environ, **_ENVIRONMENT},
                process_group=0,
            )
        self._fork_server = process, channel
        channel.send(Build(self._config, self._record))

    def _start_worker(self) -> Worker:
        """It can be sent tasks at once."""
        assert self._fork_server
        channel, theirs = self._pair()
        worker = self._workers[channel.socket.fileno()] = self.roster.add()
        self._descriptors[worker] = channel.socket.fileno()
        try:
            socket.send_fds(self._fork_server[1].socket, [b"L"], [theirs.fileno()])
            self._unborn.append((worker, theirs))
        except OSError:  # The fork server is gone or far behind. The channel then reads as closed.
            theirs.close()
        return worker

    def _kill_hung(self, worker: Worker) -> None:
        worker.killed = True
        if not worker.pid:  # It is the fork server that hangs.
            self._kill_group()
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)

    def _kill_group(self) -> None:
        """The fork server has not been waited for, so its id cannot yet belong to anything else."""
        if self._fork_server:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._fork_server[0].pid, signal.SIGKILL)

    def _forget(self, worker: Worker) -> None:
        descriptor = self._descriptors.pop(worker)
        del self._workers[descriptor]
        self.roster.workers.remove(worker)
        self.channels.pop(descriptor).socket.close()

    def _worker_died(self, worker: Worker) -> None:
        """The process is gone, or will never run again, so its slabs are safe to lend again."""
        self._forget(worker)
        self.restarts += 1
        fault = "" if not (self.built and worker.pid) else "hung" if worker.killed else "crashed"
        if fault:
            log.warning("Worker %d %s. Starting another.", worker.pid, fault)
        for assignment in worker.work:
            assignment.on_lost(fault, worker.waited if fault else 0.0)
            fault = ""

    def _fork_server_died(self) -> None:
        assert self._fork_server
        self._kill_group()
        process, channel = self._fork_server
        del self.channels[channel.socket.fileno()]
        channel.socket.close()
        while self._unborn:
            self._unborn.pop()[1].close()
        status, built = process.wait(), self.built
        self._fork_server, self.built, self.cache = None, False, CacheUse(0, 0)
        if built:
            log.warning("The fork server ended with status %d. Building the datasets again.", status)
        elif self._rest <= 0:
            self._rest = _REBUILD_SECONDS
            self._events.build_failed(f"The process that builds the datasets ended with status {status}.")
