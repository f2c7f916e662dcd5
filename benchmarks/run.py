"""One run: fork the trainers, start the server if it is ours, and work out the figures."""

import multiprocessing
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks import usage
from benchmarks.data import files
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job, Measurement
from benchmarks.trainer import Board, Log, train

FORK = multiprocessing.get_context("fork")
STEADY_BYTES = 20 << 20


@dataclass(frozen=True)
class _Reading:
    when: float
    cpu: float
    trainer_cpu: float


def measure(job: Job) -> dict[str, Any]:
    """The figures of one run. The caller kills what is left of this process's group."""
    measurement = job.measurement
    loader = LOADERS[measurement.loader].load()
    board = FORK.RawValue(Board)
    count = measurement.trainers + bool(measurement.fifth)
    pids, pipes = zip(*(_fork(job, number, board) for number in range(count)), strict=True)
    # The parent imported torch for this run, so it holds a share of those pages.
    roots = [os.getppid()]

    def read(when: float) -> _Reading:
        lead = psutil.Process(pids[0])
        return _Reading(when, usage.cpu_seconds(usage.family(roots)), usage.cpu_seconds([lead]))

    with ExitStack() as stack:
        server = None
        if measurement.loader == "ours":
            import loader_server

            server = stack.enter_context(loader_server.start(loader.config(job)))
            roots.append(server.pid)
        for pipe in pipes:
            pipe.recv()
        start = read(time.monotonic())
        for pipe in pipes:
            pipe.send(server.address if server else "")

        if server and not measurement.epochs:
            _await_steady_window(server, board)
        board.warm = True
        if not measurement.epochs:
            start, end = read(pipes[0].recv()), read(pipes[0].recv())
            board.over = True
        reporting = pipes[:-1] if measurement.fifth == "stopped" else pipes
        logs: list[Log] = [pipe.recv() for pipe in reporting]
        if measurement.epochs:
            end = read(max(log.arrivals[-1][0] for log in logs))

        figures = _speed(measurement, logs, start, end)
        figures["memory_mb"] = sum(usage.megabytes(usage.family(roots), "pss"))
        if server:
            figures |= _server_figures(job, server, logs)
    return {"version": loader.VERSION, **figures}


def unfair(measurement: Measurement, shared: int, cache: dict[str, int]) -> str | None:
    """Why a run of ours did not do the work that its name says, if so."""
    if shared and (measurement.trainers == 1 or measurement.own_seeds):
        return f"{shared} samples were replayed from the window"
    if measurement.cache == "none" and (cache["hits"] or cache["tile_hits"]):
        return "a cache served samples, though all were turned off"
    if measurement.cache == "tiles" and not cache["tile_hits"]:
        return "the tile store served nothing"
    return None


def _await_steady_window(server: Any, board: Board) -> None:
    """The window takes fresh pages while it grows, which it does once in a run's first seconds."""
    deadline = time.monotonic() + 30
    while board.lead_steps < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    before = -STEADY_BYTES
    while (used := server.status()["window_used"]) >= before + STEADY_BYTES:
        before = used
        time.sleep(0.5)


def _fork(job: Job, number: int, board: Board) -> tuple[int | None, Connection]:
    near, far = FORK.Pipe()
    process = FORK.Process(target=train, args=(job, number, board, far))
    process.start()
    far.close()
    return process.pid, near


def _speed(measurement: Measurement, logs: list[Log], start: _Reading, end: _Reading) -> dict[str, Any]:
    seconds = end.when - start.when
    counts = [log.images(start.when, end.when) for log in logs]
    images = sum(counts[: measurement.trainers])
    waits = [wait for log in logs[: measurement.trainers] for wait in log.epoch_waits]
    return {
        "images": images,
        "timed_s": seconds,
        "rate": images / seconds,
        "fifth_rate": counts[-1] / seconds if measurement.fifth == "slow" else None,
        "cpu_us": 1e6 * (end.cpu - start.cpu) / images,
        "trainer_cpu_us": 1e6 * (end.trainer_cpu - start.trainer_cpu) / counts[0],
        "first_batch_s": logs[0].arrivals[0][0] - logs[0].asked,
        "epoch_wait_ms": 1e3 * max(waits) if waits else None,
    }


def _server_figures(job: Job, server: Any, logs: list[Log]) -> dict[str, Any]:
    status = server.status()
    shared = sum(log.shared for log in logs)
    workers = psutil.Process(server.pid).children(recursive=True)
    figures = {
        "worker_mb": max(usage.megabytes(workers, "uss"), default=None),
        "decode_ratio": status["made"] / sum(count for _, count in logs[0].arrivals),
        "shared": shared,
        "cache": status["cache"],
        "error": unfair(job.measurement, shared, status["cache"]),
    }
    if job.measurement.cache == "tiles":
        store = LOADERS["ours"].load().store(job)
        stored, jpegs = (sum(p.stat().st_size for p in files(f)) for f in (store, job.folder))
        figures["store_ratio"] = stored / jpegs
    return figures
