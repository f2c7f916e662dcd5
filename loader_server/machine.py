"""How many cores and how much memory this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT = Path("/")


class Memory(NamedTuple):
    total: int
    free: int
    """What could be taken now without anything being killed."""

    def allowance(self, held: int, share: float, reserve: float) -> int:
        """At most `share` of the total, and no more than leaves `reserve` of the total free."""
        return max(0, int(min(share * self.total, held + self.free - reserve * self.total)))


def cores(root: Path = _ROOT) -> int:
    """The least of the CPU affinity, the cgroup's quota and SLURM's grant."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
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


def memory(root: Path = _ROOT) -> Memory:
    """The tightest of the host and every cgroup above this process."""
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((group / limit_file).read_text())
                if limit < host.total:
                    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                    files = int(stat[f"{prefix}inactive_file"]) + int(stat[f"{prefix}active_file"])
                    total = min(total, limit)
                    free = min(free, limit - int((group / usage_file).read_text()) + files)
    return Memory(total, free)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and their parents, under both versions."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))
