"""Where a pool's fork server and memory cache come from. It imports nothing slow, so that it can start early."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loader_server.cache.holder import Attached
    from loader_server.config.model import Config
    from loader_server.runtime.shared_memory import SharedFile
    from loader_server.runtime.subprocesses import Process

_DESCRIPTORS = 8192
MMAP_THRESHOLD, TRIM_THRESHOLD = 32 << 20, 64 << 20
"""glibc would hand image-sized blocks back to the system, and pay a page fault for every 4 kB of the next."""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD),
}


def raise_descriptor_limit() -> None:
    """Each connection and each worker takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class Launcher:
    """For the datasets of a config. A DataLoader has its own."""

    _early: "tuple[Process, socket.socket] | None" = None

    def start_early(self) -> None:
        """Have the first fork server do its imports while this process does its own."""
        raise_descriptor_limit()
        self._early = _spawn()

    def hold_cache(self, config: "Config") -> "Attached | None":
        from loader_server.cache.holder import hold_memory_cache

        return hold_memory_cache(config.settings.cache.memory)

    def launch(self, arena: "SharedFile", cache: "Attached | None") -> "tuple[Process, socket.socket]":
        """A fork server, in a process group of its own, and our end of the channel to it."""
        (process, ours), self._early = self._early or _spawn(), None
        with contextlib.suppress(OSError):  # It has ended, as the channel will tell.
            socket.send_fds(ours, [b"F"], [arena.descriptor, *([cache.descriptor] if cache else [])])
        return process, ours


def _spawn() -> "tuple[Process, socket.socket]":
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = map(str, (os.getpid(), theirs.fileno()))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "loader_server.workers.fork_server", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, **_ENVIRONMENT},
            process_group=0,
        )
    return process, ours
