"""Takes every measurement once a round, so that a machine's drift falls on all alike."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.data import Data, read_through
from benchmarks.launcher import Launcher
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement


def take(
    measurements: list[Measurement], data: Data, seconds: float, runs: int, peers_python: str
) -> Iterator[dict[str, Any]]:
    """Yields a record for each run as it ends."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    setting = {
        "invocation": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "machine": f"{cores} cores of {_processor()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}",
        "data": f"{len(data.photos):,} photos in {data.copies:,} files",
        "seconds": seconds,
    }
    with ExitStack() as stack:
        launchers: dict[str, Launcher] = {}
        jobs: list[tuple[Job, Launcher]] = []
        for measurement in measurements:
            python = peers_python if LOADERS[measurement.loader].peer else sys.executable
            if python not in launchers:
                launchers[python] = stack.enter_context(closing(Launcher(python)))
            if measurement.loader in launchers[python].installed:
                jobs.append((Job(measurement, data.root, seconds, cores), launchers[python]))
            else:
                _say(f"skipped, since {python} lacks it: {measurement.name}")

        for name in dict.fromkeys(job.measurement.data for job, _ in jobs):
            _say(f"preparing {data.root / name}")
            read_through(data.build(name))
        for job, launcher in list(jobs):
            if failure := launcher.ask("prepare", job):
                jobs.remove((job, launcher))
                yield {"name": job.measurement.name, **setting, **failure}

        for number in range(1, runs + 1):
            for job, launcher in jobs:
                figures = launcher.ask("measure", job)
                outcome = figures.get("error") or f"{figures['rate']:,.0f} images/s"
                _say(f"round {number} of {runs}: {job.measurement.name}: {outcome}")
                yield {"name": job.measurement.name, **setting, **figures}
            jobs.reverse()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
