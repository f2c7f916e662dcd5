"""Visits every sample of a dataset in forked workers, and names any sample that crashes or hangs one."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from loader_server.config.model import Config, Settings
from loader_server.pipeline.images import ImagePipeline
from loader_server.pipeline.registry import Dataset, DatasetRegistry
from loader_server.pipeline.results import Failure
from loader_server.runtime import machine
from loader_server.runtime.lifetime import depend_on

T = TypeVar("T")

_BLOCK = 32
"""Neighbours stay with one worker, since they are often neighbours on the disk."""
_TICK_SECONDS = 0.1


def open_registry(config: Config) -> DatasetRegistry:
    """Make this process fit to build datasets as a server does, and then to fork."""
    os.chdir(config.base)
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = (
        "1"  # Thread pools do not survive a fork.
    )
    return DatasetRegistry(config)


@dataclass
class _Worker:
    process: BaseProcess
    todo: NDArray[np.int64]
    """It answers for these in order, so the first is the one in hand."""
    second_try: bool
    silent: float = 0.0


class ParallelMap(Generic[T]):
    def __init__(self, dataset: Dataset, settings: Settings, visit: Callable[[int], T]) -> None:
        self._dataset = dataset
        self._size = machine.cores() if settings.workers == "auto" else settings.workers
        self._timeout = settings.sample_timeout
        self._visit = visit
        self._workers: dict[Connection, _Worker] = {}

    def run(self) -> Generator[tuple[int, T | Failure], None, None]:
        """Each index with its result, in no set order. Closing the generator ends the workers."""
        indices = np.arange(self._dataset.source.size)
        try:
            for number in range(self._size):
                self._start(indices[indices // _BLOCK % self._size == number])
            while self._workers:
                yield from self._turn()
        finally:
            for pipe in list(self._workers):
                self._end(pipe)

    def _turn(self) -> Generator[tuple[int, T | Failure], None, None]:
        began = time.monotonic()
        ready = wait(list(self._workers), _TICK_SECONDS)
        # Capped, so that being suspended does not count as a hang.
        passed = min(time.monotonic() - began, _TICK_SECONDS)
        for pipe, worker in list(self._workers.items()):
            index = int(worker.todo[0])
            if pipe not in ready:
                worker.silent += passed
                if worker.silent > self._timeout:
                    self._end(pipe)
                    self._start(worker.todo[1:])
                    yield (
                        index,
                        self._lost(
                            index, f"hung for {self._timeout:g} s. If it is only slow, raise sample_timeout."
                        ),
                    )
                continue
            try:
                result = pipe.recv()
            except (EOFError, OSError):
                code = self._end(pipe)
                if not worker.second_try:  # The system may have killed it for reasons of its own.
                    self._start(worker.todo, second_try=True)
                    continue
                self._start(worker.todo[1:])
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                yield index, self._lost(index, f"crashed its worker twice ({how}).")
                continue
            worker.todo, worker.second_try, worker.silent = worker.todo[1:], False, 0.0
            if not len(worker.todo):
                self._end(pipe)
            yield index, result

    def _lost(self, index: int, what: str) -> Failure:
        name = self._dataset.source.name(index)
        return Failure(f"{self._dataset.summary.info.name}: {name} {what}", replaceable=False)

    def _start(self, todo: NDArray[np.int64], second_try: bool = False) -> None:
        if len(todo):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(
                target=self._work, args=(os.getpid(), todo, theirs)
            )
            with theirs:
                process.start()
            self._workers[ours] = _Worker(process, todo, second_try)

    def _end(self, pipe: Connection) -> int:
        process = self._workers.pop(pipe).process
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode or 0

    def _work(self, parent: int, todo: NDArray[np.int64], pipe: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        depend_on(parent, oom_score=500)
        os.register_at_fork(after_in_child=pipe.close)  # Its closing is how the parent learns of a crash.
        for start in range(0, len(todo), _BLOCK):
            block: list[int] = todo[start : start + _BLOCK].tolist()
            if isinstance(maker := self._dataset.makers[""], ImagePipeline):
                maker.reader.source.refresh(block, 0)
                maker.reader.read_ahead(block)
            for index in block:
                pipe.send(self._visit(index))
