"""The process that holds the memory cache for a program's DataLoaders, whose servers come and go.

It is forked, which is quick. Before long it becomes a new program, so that it does not keep alive the memory that
the trainer had then.
"""

import contextlib
import math
import os
import pickle
import select
import socket
import sys
import time
import weakref
from typing import Literal

from loader_server.cache.holder import Attached, Holder, hold_memory_cache
from loader_server.dataloader.children import fork_detached, program, spawn_detached, stop
from loader_server.runtime.logs import log, log_to_stderr
from loader_server.runtime.open_files import descriptors
from loader_server.runtime.subprocesses import catch_stop_signals

Setting = int | Literal["auto"]

_FORKED_SECONDS = 20.0
_TICK_MS = 100
_ANSWER_SECONDS = 20.0


class _Keeper:
    """The trainer's handle. It only passes `end` on to its servers, and never has the memory itself."""

    def __init__(self, setting: Setting, forks: bool) -> None:
        self.owner = owner = os.getpid()
        self.end, theirs = socket.socketpair()
        with theirs:
            if forks:
                self.process = fork_detached(lambda: _run_forked(owner, theirs.fileno(), setting))
            else:
                call = program(__name__, "begin", owner, theirs.fileno(), setting)
                self.process = spawn_detached(call, [theirs.fileno()])
        end, process = self.end, self.process

        def close() -> None:
            with end, contextlib.suppress(OSError):
                if owner == os.getpid():
                    end.shutdown(socket.SHUT_RDWR)  # It wakes the keeper, whoever else has this end.
            if owner == os.getpid():
                stop(process, _ANSWER_SECONDS)

        weakref.finalize(self, close)


_keepers: dict[Setting, _Keeper] = {}


def keeper_for(setting: Setting, forks: bool) -> int | None:
    """The descriptor for `borrow_cache`, in this process or its children."""
    if not setting:
        return None
    keeper = _keepers.get(setting)
    if keeper is None or keeper.owner != os.getpid() or keeper.process.poll() is not None:
        keeper = _keepers[setting] = _Keeper(setting if setting == "auto" else int(setting), forks)
    return keeper.end.fileno()


def borrow_cache(descriptor: int) -> Attached | None:
    """Servers share the socket, and may take each other's answers, which are all alike."""
    with socket.socket(fileno=os.dup(descriptor)) as end, contextlib.suppress(OSError):
        end.send(b"?")
        if _readable(end, 1000 * _ANSWER_SECONDS):
            _, passed, _, _ = socket.recv_fds(end, 1, 1)
            if not passed:
                return None
            os.set_inheritable(passed[0], False)
            return Attached(passed[0])
    log.warning("The process that holds the memory cache does not answer, so this pass has none.")
    return None


def begin(owner: int, descriptor: int, setting: Setting) -> None:
    log_to_stderr()
    _serve(owner, socket.socket(fileno=descriptor), hold_memory_cache(setting), math.inf)


def resume(owner: int, descriptor: int, holder: bytes) -> None:
    _serve(owner, socket.socket(fileno=descriptor), pickle.loads(holder), math.inf)


def _run_forked(owner: int, descriptor: int, setting: Setting) -> None:
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    log_to_stderr()
    # The trainer's sockets and locked files must close when it closes them. Its objects still have the numbers.
    null = os.open(os.devnull, os.O_RDONLY)
    inherited = set(descriptors()) - {0, 1, 2, descriptor}
    for each in inherited - {null}:
        os.dup2(null, each, inheritable=False)
    end, holder = socket.socket(fileno=descriptor), hold_memory_cache(setting)
    if _serve(owner, end, holder, _FORKED_SECONDS):
        for each in set(descriptors()) - inherited:
            os.set_inheritable(each, True)
        with contextlib.suppress(OSError):
            os.execve(sys.executable, *program(__name__, "resume", owner, descriptor, pickle.dumps(holder)))
        _serve(owner, end, holder, math.inf)


def _serve(owner: int, end: socket.socket, holder: Holder | None, seconds: float) -> bool:
    """Whether the time ran out. If not, the trainer has ended or wants this process to."""
    caught, deadline = catch_stop_signals(), time.monotonic() + seconds
    with contextlib.suppress(ConnectionError):
        while not caught and os.getppid() == owner:
            if time.monotonic() > deadline:
                return True
            if _readable(end, _TICK_MS):
                if not end.recv(1):
                    break
                socket.send_fds(end, [b"!"], [holder.descriptor] if holder else [])
            if holder:
                holder.govern()
    if holder:
        holder.close()
    return False


def _readable(end: socket.socket, milliseconds: float) -> bool:
    poll = select.poll()
    poll.register(end, select.POLLIN)
    return bool(poll.poll(milliseconds))
