"""Calls functions on a dataset in the workers of a pool, for the commands that need no server."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import zmq

from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.results import Failure
from loader_server.workers.balancer import Assignment
from loader_server.workers.launcher import Launcher
from loader_server.workers.messages import Call
from loader_server.workers.pool import Pool, worker_count

T = TypeVar("T")

BLOCK = 32
"""Neighbours stay with one worker, since they are often neighbours on the disk."""
_POLL_MS = 100


class Executor:
    """Functions travel by name, so they must be at the top level of a module. There is no memory cache."""

    def __init__(self, config: Config, names: list[str], disk: bool = False) -> None:
        """The disk cache is used only if `disk` is set."""
        self._timeout = config.settings.sample_timeout
        cache = config.settings.cache.model_copy(update={"memory": 0} if disk else {"memory": 0, "disk": 0})
        config = dataclasses.replace(config, settings=config.settings.model_copy(update={"cache": cache}))
        self._pool = Pool(config, names, worker_count(config), 0, Launcher())

    def close(self) -> None:
        self._pool.close()

    def size(self, name: str) -> int:
        self._wait_until(lambda: self._pool.built)
        return self._pool.summaries[name].info.size

    def call(self, name: str, function: Callable[..., T], *arguments: object) -> T:
        """`function(dataset, *arguments)`."""

        def lost(fault: str, seconds: float) -> None:
            raise ServerError(f"{name}: its worker {fault or 'was lost'}. The log above may show why.")

        answers: list[T] = []
        self._wait_until(lambda: self._pool.built)
        self._pool.assign(Assignment(Call(name, function, arguments), "", answers.append, lost))
        self._wait_until(lambda: answers)
        return answers[0]

    def map(
        self, name: str, function: Callable[..., T], *arguments: object, until: Callable[[], object] = bool
    ) -> Iterator[tuple[int, T | Failure]]:
        """Each index with `function(dataset, index, *arguments)`, in no set order.

        A crash or hang gives a `Failure`. Once `until` gives true, no more blocks are begun.
        """
        size, pool = self.size(name), self._pool
        todo = list(reversed(range(size)))
        results: dict[int, T] = {}
        crashed: set[int] = set()
        faults: dict[int, str] = {}

        def lost(index: int, fault: str, seconds: float) -> None:
            if fault == "hung":
                faults[index] = f"hung for {self._timeout:g} s. If it is only slow, raise sample_timeout."
            elif fault and index in crashed:
                faults[index] = "crashed its worker twice."
            else:
                todo.append(index)
                if fault:  # The system may have killed the worker for reasons of its own.
                    crashed.add(index)

        def assignment(index: int, block: list[int]) -> Assignment:
            call = Call(name, _apply, (function, index, arguments, block if index == block[0] else []))
            done = functools.partial(results.__setitem__, index)
            return Assignment(call, "", done, functools.partial(lost, index))

        while todo or pool.busy:
            while todo and pool.balancer.room("", None):
                block = sorted(todo[-BLOCK:])
                del todo[-BLOCK:]
                pool.assign(*(assignment(index, block) for index in block))
            self._wait_until(lambda: results or not pool.busy or (todo and pool.balancer.room("", None)))
            while results:
                yield results.popitem()
            if until():
                todo.clear()
        for index, fault in faults.items():
            yield index, Failure(f"{name}: {self.call(name, _sample_name, index)} {fault}", replaceable=False)

    def _wait_until(self, condition: Callable[[], Any]) -> None:
        """While the datasets are being built, it waits whatever the condition."""
        while not (self._pool.built and condition()):
            self._pool.advance([source for source, _ in zmq.zmq_poll(self._pool.watched, _POLL_MS)])
            if self._pool.lost:
                raise ServerError("\n".join(self._pool.lost.values()))


def _apply(
    dataset: Pipeline,
    function: Callable[..., T],
    index: int,
    arguments: tuple[object, ...],
    read_ahead: list[int],
) -> T:
    if read_ahead:
        dataset.download_ahead(np.array(read_ahead))
    return function(dataset, index, *arguments)


def _sample_name(dataset: Pipeline, index: int) -> str:
    return dataset.source.name(index)
