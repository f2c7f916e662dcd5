"""Supervises the fork server and the workers: starts them, feeds them, and replaces them."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Collection, Hashable
from typing import Any

import zmq

from loader_server.cache.disk.keeper import Keeper
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.pipeline.results import DatasetSummary
from loader_server.runtime import machine
from loader_server.runtime.logs import log
from loader_server.runtime.shared_memory import SharedFile
from loader_server.runtime.subprocesses import Process
from loader_server.workers.balancer import Assignment, Balancer, Worker
from loader_server.workers.channel import Channel
from loader_server.workers.launcher import Launcher, raise_descriptor_limit
from loader_server.workers.messages import Build, Built, CacheUse, Forked

_REBUILD_SECONDS = 2.0
_LONGEST_TICK = 1.0
_DYING_SECONDS = 2.0
"""A killed process that outlasts this is stuck in the kernel, on dead storage, and runs no more code."""


def worker_count(config: Config) -> int:
    """Refuses limits that so many workers cannot run under, after raising the one on open files."""
    raise_descriptor_limit()
    count = machine.cores() if config.settings.workers == "auto" else config.settings.workers
    machine.check_limits(count)
    return count


class Pool:
    """Its owner polls what is `watched`, and calls `advance` after each poll."""

    def __init__(
        self, config: Config, names: list[str], size: int, arena_bytes: int, launcher: Launcher
    ) -> None:
        self.balancer = Balancer(size)
        self.arena = SharedFile.create("samples", arena_bytes)
        self.restarts = 0
        self.built = False
        """Whether it takes tasks."""
        self.summaries: dict[str, DatasetSummary] = {}
        self.lost: dict[str, str] = {}
        """The datasets that could not be built again, each with the reason."""
        self._holder = launcher.hold_cache(config)
        self._disk = Keeper(config.settings.cache)
        self._config = config
        self._launcher = launcher
        self._build = Build(config, names, b"")
        self._channels: dict[Worker, Channel] = {}
        self._starting: deque[tuple[Worker, socket.socket]] = deque()
        """With the end that is on its way to each. macOS can lose a descriptor that is closed in flight."""
        self._fork_server: tuple[Process, Channel] | None = None
        self._rebuild_delay = 0.0
        self._ticked = time.monotonic()

    @property
    def pids(self) -> list[int]:
        """Of the workers that were used last."""
        started = [worker.pid for worker in self.balancer.workers if worker.pid]
        return sorted(started[-self.balancer.size :])

    @property
    def cache(self) -> CacheUse:
        memory = (self._holder.memory.used, self._holder.memory.limit) if self._holder else (0, 0)
        return CacheUse(*memory, self._disk.used, self._disk.limit)

    @property
    def busy(self) -> bool:
        return any(worker.work for worker in self._channels)

    @property
    def watched(self) -> list[tuple[Any, int]]:
        """Descriptors and events, as `zmq.zmq_poll` takes them."""
        return [
            (channel.socket.fileno(), zmq.POLLIN | zmq.POLLOUT if channel.backlog else zmq.POLLIN)
            for _, channel in self._children()
        ]

    def assign(self, *assignments: Assignment) -> None:
        """They all go to one worker."""
        worker = self.balancer.choose(assignments[0]) or self._start_worker()
        for assignment in assignments:
            self.balancer.assign(worker, assignment)
            self._channels[worker].send(assignment.task)

    def advance(self, ready: Collection[object]) -> None:
        """Let time pass, and read the descriptors that the poll found ready."""
        self._tick()
        for worker, channel in self._children():
            if channel.socket.fileno() in ready:
                self._read(worker, channel)
        for _ in range(self.balancer.missing if self.built else 0):
            self._start_worker()

    def retire_surplus(self, wanted: Collection[Hashable]) -> None:
        """An idle worker ends by itself when its channel closes."""
        for worker in self.balancer.surplus(wanted):
            self._forget(worker)

    def dismiss(self, seconds: float) -> None:
        """Give the workers so long to end by themselves. It takes no task after this."""
        ends = {channel.socket.fileno(): channel.socket for channel in self._channels.values()}
        poll, deadline = select.poll(), time.monotonic() + seconds
        for end in ends.values():
            poll.register(end, select.POLLIN)
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_WR)
        while ends and (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in poll.poll(1000 * left):
                with contextlib.suppress(OSError):
                    if ends[descriptor].recv(1 << 20):
                        continue
                poll.unregister(ends.pop(descriptor))

    def close(self) -> None:
        self._disk.close()
        if self._fork_server:
            self._kill_group()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fork_server[0].wait(_DYING_SECONDS)
        for _, channel in self._children():
            channel.socket.close()
        for _, end in self._starting:
            end.close()
        if self._holder:
            self._holder.close()
            self._holder = None

    def _children(self) -> list[tuple[Worker | None, Channel]]:
        """None stands for the fork server. It comes first, so that a worker is not blamed for dying with it."""
        fork_server = [(None, self._fork_server[1])] if self._fork_server else []
        return [*fork_server, *self._channels.items()]

    def _read(self, worker: Worker | None, channel: Channel) -> None:
        channel.flush()
        try:
            messages = channel.receive()
        except EOFError:
            if worker:
                self._worker_died(worker)
            else:
                self._fork_server_died()
            return
        for message in messages:
            match message:
                case _ if worker:
                    self.balancer.answered(worker).on_done(message)
                case Forked(pid):
                    started, theirs = self._starting.popleft()
                    theirs.close()
                    started.pid, started.waited = pid, 0.0
                case Built(summaries, record, lost):
                    self.built, self.summaries, self.lost = True, summaries, lost
                    self._build = self._build._replace(earlier=self._build.earlier or record)
                    for reason in lost.values():
                        log.error("%s", reason)
                case ServerError():
                    self._build_failed(str(message))

    def _build_failed(self, message: str) -> None:
        if not self.summaries:
            raise ServerError(message)
        self._rebuild_delay = _REBUILD_SECONDS
        log.error("%s Trying again.", message)

    def _tick(self) -> None:
        now = time.monotonic()
        elapsed = min(now - self._ticked, _LONGEST_TICK)  # If this process was suspended, nobody has hung.
        self._ticked = now
        self._rebuild_delay -= elapsed
        if self._holder:
            self._holder.govern()
        for assignment in self.balancer.tick(elapsed):
            on_stuck, assignment.on_stuck = assignment.on_stuck, None
            assert on_stuck
            on_stuck()
        if self._fork_server is None and self._rebuild_delay <= 0 and not self._channels:
            self._start_fork_server()
        timeout = self._config.settings.sample_timeout
        for worker in list(self._channels):
            if worker.killed:
                if worker.waited > timeout + _DYING_SECONDS:
                    self._worker_died(worker)
            elif (worker.work or not worker.pid) and worker.waited > timeout:
                self._kill_hung(worker)

    def _start_fork_server(self) -> None:
        process, ours = self._launcher.launch(self.arena, self._holder)
        self._fork_server = process, Channel(ours, blocking=False)
        self._fork_server[1].send(self._build)

    def _start_worker(self) -> Worker:
        """It can be sent tasks at once."""
        assert self._fork_server
        ours, theirs = socket.socketpair()
        worker = self.balancer.add()
        self._channels[worker] = Channel(ours, blocking=False)
        try:
            socket.send_fds(self._fork_server[1].socket, [b"L"], [theirs.fileno()])
            self._starting.append((worker, theirs))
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
        self.balancer.workers.remove(worker)
        self._channels.pop(worker).socket.close()

    def _worker_died(self, worker: Worker) -> None:
        """The process is gone, or will never run again, so its slabs are safe to lend again."""
        self._forget(worker)
        self.restarts += 1
        fault = ""
        if self.built and worker.pid:
            fault = "hung" if worker.killed else "crashed"
            log.warning("Worker %d %s. Starting another.", worker.pid, fault)
        for assignment in worker.work:
            assignment.on_lost(fault, worker.waited if fault else 0.0)
            fault = ""  # The tasks behind the first had not begun.

    def _fork_server_died(self) -> None:
        assert self._fork_server
        self._kill_group()
        process, channel = self._fork_server
        channel.socket.close()
        while self._starting:
            self._starting.pop()[1].close()
        status, built = process.wait(), self.built
        self._fork_server, self.built = None, False
        if built:
            log.warning("The fork server ended with status %d. Building the datasets again.", status)
        elif self._rebuild_delay <= 0:  # Or else it has said why it failed.
            self._build_failed(f"The process that builds the datasets ended with status {status}.")
