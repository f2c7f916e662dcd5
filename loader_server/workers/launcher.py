"""Where a pool's fork server and memory cache come from."""

import os
import socket
import subprocess
import sys

from loader_server.cache.holder import Attached, hold_memory_cache
from loader_server.config.model import Config
from loader_server.runtime.shared_memory import SharedFile
from loader_server.runtime.subprocesses import Process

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


class Launcher:
    """For the datasets of a config. A DataLoader has its own."""

    def hold_cache(self, config: Config) -> Attached | None:
        return hold_memory_cache(config.settings.cache.memory)

    def launch(self, control: socket.socket, arena: SharedFile, cache: Attached | None) -> Process:
        """Start a fork server, in a process group of its own. `control` is its end of the channel."""
        passed = (control.fileno(), arena.descriptor, *([cache.descriptor] if cache else []))
        arguments = map(str, (os.getpid(), *passed))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "loader_server.workers.fork_server", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=passed,
            env={**os.environ, **_ENVIRONMENT},
            process_group=0,
        )
