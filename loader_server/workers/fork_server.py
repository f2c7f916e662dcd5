"""The fork server of a config: a program that builds the datasets once, and then forks the workers.

It starts no thread and opens no ZeroMQ socket, so it is always safe to fork.
"""

import contextlib
import faulthandler
import os
import socket
import sys

from loader_server.cache.memory import MemoryCache
from loader_server.errors import ServerError
from loader_server.runtime.logs import log_to_stderr
from loader_server.runtime.shared_memory import SharedFile
from loader_server.runtime.subprocesses import depend_on, export_system_proxies
from loader_server.workers.build import build_all
from loader_server.workers.channel import Channel
from loader_server.workers.forking import fork_on_request, receive_build
from loader_server.workers.worker import serve_tasks


def main(server: int, control_descriptor: int) -> None:
    depend_on(server, oom_score=500)
    log_to_stderr()
    faulthandler.enable()
    export_system_proxies()
    control = Channel(socket.socket(fileno=control_descriptor), blocking=True)
    _, descriptors, _, _ = socket.recv_fds(control.socket, 1, 2)
    if not descriptors:  # The server could not start.
        return
    for descriptor in (control_descriptor, *descriptors):
        os.set_inheritable(descriptor, False)
    build = receive_build(control)
    config = build.config
    with contextlib.suppress(OSError):  # A node of a cluster need not have the config's folder.
        os.chdir(config.base)  # Relative paths in the user's code start where all others do.
    arena = SharedFile(descriptors[0])
    memory = MemoryCache.attach(descriptors[1]) if descriptors[1:] else None
    try:
        registry, built = build_all(build, memory)
    except ServerError as error:
        control.send(ServerError(f"{config.path}: {error}" if config.path else str(error)))
        return
    control.send(built)
    del build, built  # The server keeps the record.
    fork_on_request(control, lambda channel: serve_tasks(channel, registry, arena.view))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
