"""What every fork server does once it has its datasets: it forks a worker for each socket that it is sent."""

import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from loader_server.runtime.logs import log
from loader_server.runtime.subprocesses import depend_on, flush_output
from loader_server.workers.channel import Channel
from loader_server.workers.messages import Build, Forked

_RETRY_SECONDS = 1.0


def receive_build(control: Channel) -> Build:
    # The server learns of a death when the channel closes, so no worker or child of a factory may hold it.
    os.register_at_fork(after_in_child=control.socket.close)
    while not (received := control.receive()):
        pass
    build: Build = received[0]
    return build


def fork_on_request(control: Channel, serve: Callable[[Channel], None]) -> None:
    gc.freeze()  # Or each worker's collector would write to every object, and so copy its page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Dead workers need no waiting for.
    fork_server = os.getpid()
    while True:
        _, descriptors, _, _ = socket.recv_fds(control.socket, 1, 1)
        if not descriptors:  # The server is gone.
            os.killpg(0, signal.SIGKILL)
        with socket.socket(fileno=descriptors[0]) as end:
            end.set_inheritable(False)
            flush_output()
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
        # The server learns of a death when the channel closes, so no child of the user's code may hold it.
        os.register_at_fork(after_in_child=channel.socket.close)
        serve(channel)
        flush_output()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
