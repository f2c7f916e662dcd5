"""The fork server: builds the datasets once, then forks a worker for each socket that it is sent.

It starts no thread and opens no ZeroMQ socket, so it is always safe to fork.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from loader_server.cache.memory import MemoryCache
from loader_server.errors import ServerError
from loader_server.runtime.logs import log, log_to_stderr
from loader_server.runtime.shared_memory import SharedFile
from loader_server.runtime.subprocesses import depend_on, export_system_proxies
from loader_server.workers.build import build_all
from loader_server.workers.channel import Channel
from loader_server.workers.messages import Forked
from loader_server.workers.worker import serve_tasks

_RETRY_SECONDS = 1.0


def main(
    server: int, control_descriptor: int, arena_descriptor: int, cache_descriptor: int | None = None
) -> None:
    depend_on(server, oom_score=500)
    log_to_stderr()
    faulthandler.enable()
    export_system_proxies()
    os.set_inheritable(control_descriptor, False)
    os.set_inheritable(arena_descriptor, False)
    control = Channel(socket.socket(fileno=control_descriptor), blocking=True)
    # The server learns of a death when the channel closes, so no worker or child of a factory may hold it.
    os.register_at_fork(after_in_child=control.socket.close)
    while not (received := control.receive()):
        pass
    config = received[0].config
    with contextlib.suppress(OSError):  # A node of a cluster need not have the config's folder.
        os.chdir(config.base)  # Relative paths in the user's code start where all others do.
    arena = SharedFile(arena_descriptor)
    memory = None
    if cache_descriptor is not None:
        os.set_inheritable(cache_descriptor, False)
        memory = MemoryCache.attach(cache_descriptor)
    try:
        registry, built = build_all(received[0], memory)
    except ServerError as error:
        control.send(ServerError(f"{config.path}: {error}" if config.path else str(error)))
        return
    gc.freeze()  # Or each worker's collector would write to every object, and so copy its page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Dead workers need no waiting for.
    control.send(built)
    del received, built  # The server keeps the record.
    _fork_on_request(control, lambda channel: serve_tasks(channel, registry, arena.view))


def _fork_on_request(control: Channel, serve: Callable[[Channel], None]) -> None:
    fork_server = os.getpid()
    while True:
        _, descriptors, _, _ = socket.recv_fds(control.socket, 1, 1)
        if not descriptors:  # The server is gone.
            os.killpg(0, signal.SIGKILL)
        with socket.socket(fileno=descriptors[0]) as end:
            end.set_inheritable(False)
            sys.stdout.flush()
            try:
                if (pid := os.fork()) == 0:
                    _become_worker(fork_server, Channel(end, blocking=True), serve)
            except OSError as error:
                log.warning("Cannot start a worker: %s. Trying again.", error.strerror)
                time.sleep(_RETRY_SECONDS)
                pid = 0
        control.send(Forked(pid))


def _become_worker(fork_server: int, channel: Channel, serve: Callable[[Channel], None]) -> NoReturn:
    try:
        depend_on(fork_server, oom_score=1000)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        serve(channel)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
