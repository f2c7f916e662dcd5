"""CPU time, disk reads and memory of whole process trees."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def family(pids: Iterable[int]) -> set[psutil.Process]:
    """These processes and all their descendants."""
    roots = [psutil.Process(pid) for pid in pids]
    return {member for root in roots for member in (root, *root.children(recursive=True))}


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """User and system time so far, with that of children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def bytes_read(processes: Iterable[psutil.Process]) -> int:
    """What they have fetched from disks so far, by the kernel's count. macOS keeps none."""
    total = 0
    for process in processes:
        with suppress(psutil.Error, AttributeError):
            total += process.io_counters().read_bytes
    return total


def megabytes(processes: Iterable[psutil.Process], kind: str) -> list[float]:
    """Each one's "pss" (shared pages divided among their users; Linux only) or "uss" (private)."""
    sizes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            sizes.append(getattr(memory, kind, memory.uss) / 1e6)
    return sizes
