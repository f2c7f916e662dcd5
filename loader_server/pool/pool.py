"""The front's side of the template and the loaders: starts them, feeds them, and replaces them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from loader_server.config.model import Config
from loader_server.logs import log
from loader_server.pool.channel import Channel
from loader_server.pool.orders import BuildFailed, Built, CacheUse, Done, Offer, Started, Task

W = TypeVar("W", contravariant=True)

_DEPTH = 2
"""Tasks at a loader at once: the second saves it from waiting for the front."""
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


class Events(Protocol[W]):
    def built(self, offers: dict[str, Offer]) -> None: ...

    def build_failed(self, message: str) -> None: ...

    def done(self, work: W, done: Done) -> None: ...

    def lost(self, work: W, fault: str) -> None:
        """Its loader is gone. `fault` is "crashed" or "hung" if it was at this work, and else empty."""


@dataclass(eq=False)
class _Loader(Generic[W]):
    channel: Channel
    pid: int = 0
    work: deque[W] = field(default_factory=deque)
    silent: float = 0.0
    """Seconds for which it has owed an answer."""
    fault: str = "crashed"
    killed: bool = False
    wary: bool = False
    """Its last task may hang it, so nothing is queued behind that."""


class Pool(Generic[W]):
    """`W` is whatever the front ties to a task."""

    def __init__(self, config: Config, size: int, arena_descriptor: int, events: Events[W]) -> None:
        self.size = size
        self.restarts = 0
        self.cache = CacheUse(0, 0)
        self.channels: dict[int, Channel] = {}
        """What the front must poll, by descriptor."""
        self._config = config
        self._arena_descriptor = arena_descriptor
        self._events = events
        self._loaders: dict[int, _Loader[W]] = {}
        self._template: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._built = False
        self._rest = 0.0

    @property
    def pids(self) -> list[int]:
        return [loader.pid for loader in self._loaders.values() if loader.pid]

    def free_loaders(self) -> list[_Loader[W]]:
        """The loaders with the least to do, if they can take more."""
        alive = (loader for loader in self._loaders.values() if loader.pid and not loader.killed)
        usable = [loader for loader in alive if not (loader.wary and loader.work)]
        least = min((len(loader.work) for loader in usable), default=_DEPTH)
        return [loader for loader in usable if len(loader.work) == least < _DEPTH]

    def assign(self, loader: _Loader[W], work: W, task: Task, *, suspect: bool) -> None:
        loader.wary = suspect
        loader.work.append(work)
        loader.channel.send(task)

    def read(self, descriptor: int) -> None:
        channel, loader = self.channels[descriptor], self._loaders.get(descriptor)
        try:
            messages = channel.receive()
        except EOFError:
            self._bury(descriptor) if loader else self._bury_template()
            return
        for message in messages:
            match message:
                case Done() if loader:
                    loader.silent = 0
                    self._events.done(loader.work.popleft(), message)
                case Started(pid) if loader:
                    loader.pid, loader.silent = pid, 0
                case CacheUse():
                    self.cache = message
                case Built(offers):
                    self._built = True
                    self._events.built(offers)
                case BuildFailed(text):
                    self._rest = _REBUILD_SECONDS
                    self._events.build_failed(text)

    def tick(self, elapsed: float) -> None:
        elapsed = min(elapsed, _LONGEST_TICK)  # If the whole server was suspended, nobody has hung.
        self._rest -= elapsed
        if self._template is None and self._rest <= 0 and not self._loaders:
            self._start_template()
        while self._built and len(self._loaders) < self.size:
            self._start_loader()
        for descriptor, loader in list(self._loaders.items()):
            if loader.work or loader.killed or not loader.pid:
                loader.silent += elapsed
            if loader.killed and loader.silent > _DYING_SECONDS:
                self._bury(descriptor)
            elif not loader.killed and loader.silent > self._config.settings.sample_timeout:
                self._kill_hung(loader)

    def close(self) -> None:
        if self._template:
            self._kill_group()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._template[0].wait(_DYING_SECONDS)
        for channel in self.channels.values():
            channel.socket.close()

    def _pair(self) -> tuple[Channel, socket.socket]:
        ours, theirs = socket.socketpair()
        channel = self.channels[ours.fileno()] = Channel(ours, blocking=False)
        return channel, theirs

    def _start_template(self) -> None:
        channel, theirs = self._pair()
        with theirs:
            passed = (theirs.fileno(), self._arena_descriptor)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "loader_server.pool.template",
                    *map(str, (os.getpid(), *passed)),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env={**os.environ, **_ENVIRONMENT},
                process_group=0,
            )
        self._template = process, channel
        channel.send(self._config)

    def _start_loader(self) -> None:
        assert self._template
        channel, theirs = self._pair()
        self._loaders[channel.socket.fileno()] = _Loader(channel)
        with theirs, contextlib.suppress(OSError):  # If the template is gone, the channel reads as closed.
            socket.send_fds(self._template[1].socket, [b"L"], [theirs.fileno()])

    def _kill_hung(self, loader: _Loader[W]) -> None:
        loader.killed, loader.fault, loader.silent = True, "hung", 0
        if not loader.pid:  # It is the template that hangs.
            self._kill_group()
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(loader.pid, signal.SIGKILL)

    def _kill_group(self) -> None:
        """The template has not been waited for, so its id cannot yet belong to anything else."""
        if self._template:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._template[0].pid, signal.SIGKILL)

    def _bury(self, descriptor: int) -> None:
        """The process is gone, or will never run again, so its slabs are safe to lend again."""
        loader = self._loaders.pop(descriptor)
        self.channels.pop(descriptor).socket.close()
        self.restarts += 1
        if self._built and loader.pid:
            log.warning("Loader %d %s. Starting another.", loader.pid, loader.fault)
        for number, work in enumerate(loader.work):
            self._events.lost(work, loader.fault if self._built and number == 0 else "")

    def _bury_template(self) -> None:
        assert self._template
        self._kill_group()
        process, channel = self._template
        del self.channels[channel.socket.fileno()]
        channel.socket.close()
        status, built = process.wait(), self._built
        self._template, self._built, self.cache = None, False, CacheUse(0, 0)
        if built:
            log.warning("The loaders' template ended with status %d. Building the datasets again.", status)
        elif self._rest <= 0:
            self._rest = _REBUILD_SECONDS
            self._events.build_failed(f"The process that builds the datasets ended with status {status}.")
