"""Reads a chunk's remote samples concurrently, while the worker decodes those that have come."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

IN_FLIGHT = 32
"""Reads that one worker has under way or holds unused."""


class Fetcher(Generic[T]):
    def __init__(self, read: Callable[[int], T]) -> None:
        self._read = read
        self._pool: tuple[int, ThreadPoolExecutor] | None = None
        self._waiting: deque[int] = deque()
        self._started: dict[int, Future[T]] = {}

    def expect(self, indices: Sequence[int]) -> None:
        """Replaces what was expected before."""
        for future in self._started.values():
            future.cancel()
        self._started, self._waiting = {}, deque(indices)
        self._top_up()

    def has_started(self, index: int) -> bool:
        return index in self._started

    def peek(self, index: int) -> T:
        """What `get` will give for a read that has started."""
        return self._started[index].result()

    def get(self, index: int) -> T:
        if index not in self._started:
            return self._read(index)
        while (first := next(iter(self._started))) != index:  # A cache had these after all.
            self._started.pop(first).cancel()
        future = self._started.pop(index)
        self._top_up()
        return future.result()

    def _top_up(self) -> None:
        while self._waiting and len(self._started) < IN_FLIGHT:
            if self._pool is None or self._pool[0] != os.getpid():  # Threads do not survive a fork.
                self._pool = os.getpid(), ThreadPoolExecutor(IN_FLIGHT)
            if (index := self._waiting.popleft()) not in self._started:
                self._started[index] = self._pool[1].submit(self._read, index)
