"""How many cores, and how much memory and address space, this process may really use."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from loader_server.errors import ServerError

_ROOT = Path("/")
_LEAST_ADDRESS_SPACE = 800_000 << 10
"""A worker's libraries take about half of this, and so no shared file may have any of it."""
_LEAST_DATA = 400_000 << 10
_MAPPED_SHARE = 0.2
"""Of the address space beyond the least, for each shared file. The rest is for the user's code and the heap."""
_SERVER_DESCRIPTORS = 48
_SERVER_THREADS = 6
_PER_WORKER = 2
"""Descriptors, and likewise processes and threads: its own, and its part of the sockets' I/O threads."""
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""A cgroup's limit, its use, and the prefix of the keys in `memory.stat`."""


class MemoryInfo(NamedTuple):
    total: int
    free: int
    """What could be taken now without anything being killed."""

    def allowance(self, held: int, share: float, reserve: float) -> int:
        """At most `share` of the total, and no more than leaves `reserve` of the total free."""
        return max(0, int(min(share * self.total, held + self.free - reserve * self.total)))


def cores(root: Path = _ROOT) -> int:
    """The least of the CPU affinity, the cgroup's quota, SLURM's grant and the workers that ulimit allows."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits.append((_ulimit(resource.RLIMIT_NOFILE) - _SERVER_DESCRIPTORS) // _PER_WORKER)
    limits.append((_ulimit(resource.RLIMIT_NPROC) - _threads_in_use() - _SERVER_THREADS) // _PER_WORKER)
    grant = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if grant.isdecimal():
        limits.append(int(grant))
    for group in _cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return max(1, min(limits))


def memory(root: Path = _ROOT) -> MemoryInfo:
    """The tightest of the host, strict overcommit, ulimit and every cgroup above this process."""
    host = psutil.virtual_memory()
    total = min(host.total, _ulimit(resource.RLIMIT_AS), _ulimit(resource.RLIMIT_DATA))
    free = min(host.available, total)
    if strict := commit_limit(root):
        total, free = min(total, strict.total), min(free, strict.free)
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((group / limit_file).read_text())
                if limit < host.total:
                    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                    files = int(stat[f"{prefix}inactive_file"]) + int(stat[f"{prefix}active_file"])
                    total = min(total, limit)
                    free = min(free, limit - int((group / usage_file).read_text()) + files)
    return MemoryInfo(total, free)


def memory_limiters(root: Path = _ROOT) -> list[int]:
    """Names the cgroups that limit this process's memory. Processes with the same draw on one allowance."""
    host, found = psutil.virtual_memory().total, set()
    for group in _cgroups("memory", root):
        for limit_file, _, _ in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                if int((group / limit_file).read_text()) < host:
                    found.add(group.stat().st_ino)
    return sorted(found)


def commit_limit(root: Path = _ROOT) -> MemoryInfo | None:
    """What Linux will promise to all processes together, if it is set never to overcommit."""
    with contextlib.suppress(OSError):
        if (root / "proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            rows = (line.split() for line in (root / "proc/meminfo").read_text().splitlines())
            sizes = {row[0]: int(row[1]) << 10 for row in rows}
            return MemoryInfo(sizes["CommitLimit:"], max(0, sizes["CommitLimit:"] - sizes["Committed_AS:"]))
    return None


def mappable(size: int) -> int:
    """As much of `size` as one shared file may have under `ulimit -v` and `ulimit -f`."""
    room = max(0, _ulimit(resource.RLIMIT_AS) - _LEAST_ADDRESS_SPACE)
    return min(size, int(_MAPPED_SHARE * room), _ulimit(resource.RLIMIT_FSIZE))


def check_limits(workers: int = 1) -> None:
    """Refuse a limit that a server cannot work under, before a library dies of it without saying why."""
    own = _PER_WORKER * workers
    for option, what, kind, unit, least in (
        ("-v", "kB of address space", resource.RLIMIT_AS, 1024, _LEAST_ADDRESS_SPACE),
        ("-d", "kB of data", resource.RLIMIT_DATA, 1024, _LEAST_DATA),
        ("-f", "kB in a file", resource.RLIMIT_FSIZE, 1024, 1024),
        ("-n", "open files", resource.RLIMIT_NOFILE, 1, _SERVER_DESCRIPTORS + own),
        ("-u", "processes and threads", resource.RLIMIT_NPROC, 1, _threads_in_use() + _SERVER_THREADS + own),
    ):
        if _ulimit(kind) < least:
            raise ServerError(
                f"`ulimit {option}` allows {_ulimit(kind) // unit} {what}, and the server needs at least "
                f"{least // unit}. Raise that limit, or ask the job's scheduler for more."
            )


def _ulimit(kind: int) -> int:
    limit = resource.getrlimit(kind)[0]
    exempt = kind == resource.RLIMIT_NPROC and os.getuid() == 0
    return sys.maxsize if exempt or limit == resource.RLIM_INFINITY else limit


def _threads_in_use() -> int:
    """What counts against `ulimit -u`: all of this user's threads on Linux, and processes elsewhere."""
    if _ulimit(resource.RLIMIT_NPROC) == sys.maxsize:
        return 0
    processes = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    own = (info for info in processes if info["uids"] and info["uids"].real == os.getuid())
    return sum((info["num_threads"] or 1) if psutil.LINUX else 1 for info in own)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and their parents, under both versions."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))
