"""One run: fork the trainers, start the server if it is ours, and work out the figures."""

import multiprocessing
import os
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks import usage
from benchmarks.data import drop_from_page_cache, read_through
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement
from benchmarks.trainer import Board, Log, train

FORK = multiprocessing.get_context("fork")
STEADY_BYTES = 20 << 20
JOB_EPOCHS = (1, 5, 20)


@dataclass(frozen=True)
class _Reading:
    when: float
    cpu: float
    trainer_cpu: float
    bytes_read: int


def measure(job: Job) -> dict[str, Any]:
    """The figures of one run. The caller kills what is left of this process's group."""
    measurement = job.measurement
    loader = LOADERS[measurement.loader].load()
    _set_page_cache(job)
    board = FORK.RawValue(Board)
    count = measurement.trainers + bool(measurement.fifth)
    pids, pipes = zip(*(_fork(job, number, board) for number in range(count)), strict=True)
    # The parent imported torch for this run, so it holds a share of those pages.
    roots = [os.getppid()]

    def read(when: float) -> _Reading:
        family, lead = usage.family(roots), [psutil.Process(pids[0])]
        return _Reading(when, usage.cpu_seconds(family), usage.cpu_seconds(lead), usage.bytes_read(family))

    with ExitStack() as stack:
        for pipe in pipes:
            pipe.recv()
        start = origin = replace(read(0), when=time.monotonic())
        server = None
        if measurement.loader == "ours":
            import loader_server

            server = stack.enter_context(loader_server.start(loader.config(job)))
        for pipe in pipes:
            pipe.send(server.address if server else "")

        if server and measurement.steady and not measurement.filling_epochs:
            _await_steady_window(server, board)
        board.warm = True
        if measurement.steady:
            start, end = read(pipes[0].recv()), read(pipes[0].recv())
            board.over = True
        reporting = pipes[:-1] if measurement.fifth == "stopped" else pipes
        logs: list[Log] = [pipe.recv() for pipe in reporting]
        if not measurement.steady:
            end = read(max(log.arrivals[-1][0] for log in logs))

        figures = _speed(job, logs, start, end) | epoch_figures(logs[0], origin.when)
        figures["memory_mb"] = sum(usage.megabytes(usage.family(roots), "pss"))
        figures["memory_limit_mb"] = job.memory_limit / 1e6 or None
        if server:
            figures |= _server_figures(server, logs)
    return {"version": loader.VERSION, **figures, "error": unfair(measurement, figures)}


def unfair(measurement: Measurement, figures: dict[str, Any]) -> str | None:
    """Why a run did not do the work that its name says, if so."""
    shared, cache = figures.get("shared", 0), figures.get("cache", {})
    # The last sample that is prefetched for an epoch is computed with its copies, which then count as shared.
    copies = (measurement.work.repeats - 1) * figures.get("epochs_ended", 0)
    if shared > copies and (measurement.trainers == 1 or measurement.own_seeds):
        return f"{shared} samples were replayed from the window"
    if measurement.cache == "none" and (cache.get("hits") or cache.get("disk_hits")):
        return "a cache served samples, though all were turned off"
    if measurement.on_disk and not measurement.throttle and not cache.get("disk_hits"):
        return "the disk tier served nothing"
    if measurement.cold and not figures["read_kb"]:
        return "nothing was read from a disk. Put the work folder on one"
    return None


def epoch_figures(log: Log, origin: float) -> dict[str, float]:
    """Images/s of whole jobs that began at `origin`, and of the second epoch, as far as they were completed."""
    ends = [log.arrivals[count - 1][0] for count in log.epoch_ends]
    if not ends:
        return {}
    images = sum(count for _, count in log.arrivals[: log.epoch_ends[0]])
    figures = {f"job_{n}": n * images / (ends[n - 1] - origin) for n in JOB_EPOCHS if n <= len(ends)}
    if len(ends) > 1:
        figures["epoch_2"] = images / (ends[1] - ends[0])
    return {"epoch_images": images, **figures}


def _set_page_cache(job: Job) -> None:
    """Whatever an earlier run left, the data is all in the page cache, or none of it. Our pixels never are."""
    measurement = job.measurement
    folder = job.prepared if LOADERS[measurement.loader].converts else job.folder
    (drop_from_page_cache if measurement.cold else read_through)(folder)
    if measurement.on_disk:
        drop_from_page_cache(job.prepared)


def _await_steady_window(server: Any, board: Board) -> None:
    """The window takes fresh pages while it grows, which it does once in a run's first seconds."""
    deadline = time.monotonic() + 30
    while board.lead_steps < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    before = -STEADY_BYTES
    while (used := server.status()["window_used"]) >= before + STEADY_BYTES:
        before = used
        time.sleep(1)


def _fork(job: Job, number: int, board: Board) -> tuple[int | None, Connection]:
    near, far = FORK.Pipe()
    process = FORK.Process(target=train, args=(job, number, board, far))
    process.start()
    far.close()
    return process.pid, near


def _speed(job: Job, logs: list[Log], start: _Reading, end: _Reading) -> dict[str, Any]:
    measurement = job.measurement
    counts = [log.images(start.when, end.when) for log in logs]
    images = sum(counts[: measurement.trainers])
    waits = [wait for log in logs[: measurement.trainers] for wait in log.epoch_waits]
    # The rate leaves out every loader's start-up, up to its first burst. FFCV compiles for seconds.
    first = logs[0].arrivals[job.cores - 1][0] if len(logs[0].arrivals) > job.cores else start.when
    since = start.when if measurement.steady else first
    seconds = end.when - since
    rate = sum(log.images(since, end.when) for log in logs[: measurement.trainers]) / seconds
    read = (end.bytes_read - start.bytes_read) / images
    return {
        "images": images,
        "timed_s": seconds,
        "rate": rate,
        "read_kb": read / 1e3,
        "read_mb_s": read * rate / 1e6,
        "fifth_rate": counts[-1] / seconds if measurement.fifth == "slow" else None,
        # Workers that have ended may take their time with them.
        "cpu_us": 1e6 * (end.cpu - start.cpu) / images if measurement.persistent else None,
        "trainer_cpu_us": 1e6 * (end.trainer_cpu - start.trainer_cpu) / counts[0],
        "first_batch_s": logs[0].arrivals[0][0] - logs[0].asked,
        "epoch_wait_ms": 1e3 * statistics.median(waits) if waits else None,
    }


def _server_figures(server: Any, logs: list[Log]) -> dict[str, Any]:
    status = server.status()
    workers = psutil.Process(server.pid).children(recursive=True)
    return {
        "worker_mb": max(usage.megabytes(workers, "uss"), default=None),
        "decode_ratio": status["made"] / sum(count for _, count in logs[0].arrivals),
        "shared": sum(log.stats["shared"] for log in logs),
        "epochs_ended": len(logs[0].epoch_ends),
        "cache": {name: value for name, value in status["cache"].items() if isinstance(value, int | float)},
    }
