"""One trainer process. It takes batches without a pause, and notes when each arrives.

Trainer 0 marks the start and the end of the timed stretch. No trainer waits at the start, since
a queue that filled meanwhile would count as speed.
"""

import ctypes
import os
import signal
import time
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job
from benchmarks.model import training_step

WARM_UP = 0.05  # as a share of the timed stretch
SLOWDOWN = 10


class Board(ctypes.Structure):
    """Shared by a run's processes. It has no lock, which a stopped trainer might hold."""

    _fields_ = (("lead_steps", ctypes.c_int64), ("warm", ctypes.c_bool), ("over", ctypes.c_bool))


@dataclass
class Log:
    asked: float  # all times are time.monotonic(), which processes share
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # when, and how many images
    epoch_waits: list[float] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)  # the number of arrivals by then
    stats: dict[str, Any] = field(default_factory=dict)  # of our loaders

    def images(self, start: float, end: float) -> int:
        return sum(count for when, count in self.arrivals if start < when <= end)


def train(job: Job, number: int, board: Board, pipe: Connection) -> None:
    """Say that we are ready, receive the address, send any marks, and end with the log."""
    measurement = job.measurement
    loader = LOADERS[measurement.loader].load()
    step = training_step() if measurement.work.trains else None
    role = measurement.fifth if number == measurement.trainers else None
    pipe.send(None)
    address = pipe.recv()
    time.sleep(number * measurement.apart)

    log = Log(asked=time.monotonic())
    marks = _marks(job, log, board, pipe) if number == 0 and measurement.steady else iter(())
    for epoch, batches in enumerate(loader.epochs(job, number * measurement.own_seeds, address)):
        counts = epoch >= measurement.filling_epochs
        if epoch and epoch == measurement.filling_epochs:
            next(marks, None)
        began = time.monotonic()
        for position, batch in enumerate(batches):
            now = time.monotonic()
            log.arrivals.append((now, len(_images(job, batch))))
            if epoch and not position:
                log.epoch_waits.append(now - began)
            if number == 0:
                board.lead_steps += 1
            if counts:
                next(marks, None)
            if counts and step:
                step(*batch)
            if role == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            while role and board.lead_steps < SLOWDOWN * len(log.arrivals) and not board.over:
                time.sleep(0.02)
            if board.over:
                break
        else:
            log.epoch_ends.append(len(log.arrivals))
        if board.over or (epoch + 1 == measurement.epochs and not measurement.steady):
            if measurement.ours:
                log.stats = batches.stats()
            pipe.send(log)
            signal.pause()  # stay to be measured; the run's end kills this process


def _marks(job: Job, log: Log, board: Board, pipe: Connection) -> Iterator[None]:
    """Advanced once a batch, it sends the times at which the warm-up and the run end.

    Workers deliver in bursts of a batch each, so both stretches are whole bursts. A loader that fills a
    cache gets no warm-up beyond that: all of the next epoch counts.
    """
    filling = job.measurement.filling_epochs
    epochs = max(job.measurement.epochs, filling + 1 if filling else 0)
    deadline = log.arrivals[-1][0] + WARM_UP * job.seconds
    while not filling and (log.arrivals[-1][0] < deadline or not board.warm):
        yield from [None] * job.cores
    pipe.send(log.arrivals[-1][0])
    deadline = log.arrivals[-1][0] + job.seconds
    while log.arrivals[-1][0] < deadline or len(log.epoch_ends) < epochs:
        yield from [None] * job.cores
    pipe.send(log.arrivals[-1][0])


def _images(job: Job, batch: Any) -> Sized:
    """The batch's images (the first view, of several), which must be what was asked for."""
    holder = batch
    while not isinstance(batch, torch.Tensor):
        holder, batch = batch, batch["image" if isinstance(batch, dict) else 0]
    work = job.measurement.work
    images: Sized = holder if batch.ndim == len(work.shape) else batch  # detection sources give a list
    found = (tuple(batch.shape[-len(work.shape) :]), batch.dtype)
    shapes = [(3, *size) for size in work.buckets] if work.buckets else [work.shape]
    wanted = [(shape, getattr(torch, work.dtype)) for shape in shapes]
    if found not in wanted:
        raise ValueError(f"{job.measurement.name} gave images of {found}, not {wanted}.")
    return images
