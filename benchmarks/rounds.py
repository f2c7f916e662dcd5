"""Takes every measurement once a round, so that a machine's drift falls on all alike."""

import hashlib
import importlib.util
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.data import Data
from benchmarks.launcher import Launcher
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement
from benchmarks.results import Results


def take(
    measurements: list[Measurement],
    data: Data,
    seconds: float,
    runs: int,
    peers_python: str,
    earlier: Results,
) -> Iterator[dict[str, Any]]:
    """Yields a record for each run as it ends, until each measurement has `runs` with the `earlier` ones.

    With no `runs` it only makes the data.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    pixel_bytes, code = data.pixel_bytes(), _source_digest()
    common = {
        "invocation": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "machine": f"{cores} cores of {_processor()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}",
        "data": f"{len(data.photos):,} photos in {data.copies:,} files, {pixel_bytes / 1e9:.1f} GB when decoded",
        "seconds": seconds,
    }

    def setting(measurement: Measurement) -> dict[str, Any]:
        return {"name": measurement.name, **common, "code": code if measurement.ours else None}

    done = {m: len(earlier.counted(m, setting(m))) for m in measurements}
    with ExitStack() as stack:
        launchers: dict[str, Launcher] = {}
        jobs: list[tuple[Job, Launcher]] = []
        for measurement in (m for m in measurements if done[m] < runs or not runs):
            python = peers_python if LOADERS[measurement.loader].peer else sys.executable
            if python not in launchers:
                launchers[python] = stack.enter_context(closing(Launcher(python)))
            if measurement.loader in launchers[python].installed:
                jobs.append((Job(measurement, data.root, seconds, cores, pixel_bytes), launchers[python]))
            else:
                _say(f"skipped, since {python} lacks it: {measurement.name}")

        for name in dict.fromkeys(job.measurement.data for job, _ in jobs):
            _say(f"preparing {data.root / name}")
            data.build(name)
        for job, launcher in list(jobs):
            if not (job.measurement.on_disk or LOADERS[job.measurement.loader].converts):
                continue
            if failure := launcher.ask("prepare", job):
                jobs.remove((job, launcher))
                yield setting(job.measurement) | failure

        for number in range(1, runs + 1):
            for job, launcher in jobs[:: 1 if number % 2 else -1]:
                measurement, began = job.measurement, time.monotonic()
                if done[measurement] >= number:
                    continue
                figures = launcher.ask("measure", job)
                if reason := figures.get("skipped"):
                    jobs.remove((job, launcher))
                    _say(f"skipped, since {reason}: {measurement.name}")
                    continue
                outcome = figures.get("error") or f"{figures['rate']:,.0f} images/s"
                _say(
                    f"round {number} of {runs}: {measurement.name}: {outcome} ({time.monotonic() - began:.0f} s)"
                )
                yield setting(measurement) | figures


def _source_digest() -> str:
    """Tells one state of loader-server's code from another, committed or not."""
    digest = hashlib.sha256()
    for package in ("loader_server", "loader_client", "loader_protocol"):
        for path in sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
