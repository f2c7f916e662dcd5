"""The memory that decoded pixels are kept in: one file, which holds all of its own state.

Any process that has it may be killed or frozen at any instruction. So:

- The data is cut into blocks. An *extent* is a run of blocks, which is appended to, and freed as a whole.
- Whoever writes to an extent or frees it has a record lock on it. Nobody waits for one: a frozen process keeps
  one extent from the others, and a dead one none.
- Freeing raises the *generation* of the blocks before it touches a byte. That ends the entries in them.
- Readers take no lock. What they read is good if `layout`, which each freeing renews, is the same afterwards.
"""

import contextlib
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from loader_server.cache.usage import SEATS, Usage
from loader_server.runtime.shared_memory import HUGE_PAGE, SharedFile, sparse_file

FORMAT = 2
"""Raise it with any change to what this file, `usage` or `entries` keep in the memory."""
ALIGNMENT = 64
BUCKET = 8
"""Slots of the index that are searched together."""
MOST_BYTES = 1 << 42
_BLOCKS = 1024
_ENTRIES_PER_EXTENT = 16
"""So that little is lost at its end."""
_LEAST_EXTENTS = 16
_MOST_DISUSE = 0.4
"""An extent with this share of its entries out of use is worth decoding the others again."""
_BYTES_PER_BUCKET = 6144
_LEAST_FOR_HUGE_PAGES = 64 * HUGE_PAGE
_FIXED_BYTES = 1 << 20
"""Room for all of the header but the index."""
_CAPACITY, _LIMIT, _LAYOUT = range(3)


def _header_size(capacity: int) -> int:
    index = capacity // _BYTES_PER_BUCKET * BUCKET * 8 + mmap.PAGESIZE
    return math.ceil((_FIXED_BYTES + index) / HUGE_PAGE) * HUGE_PAGE


def overhead(capacity: int) -> int:
    """How much larger the file is than its data."""
    return _header_size(capacity) + HUGE_PAGE


class Place(NamedTuple):
    offset: int
    generation: int


class MemoryCache:
    def __init__(self, capacity: int, name: str = "cache") -> None:
        """An empty one. `shared_memory.room_for` must allow the capacity and its `overhead`."""
        descriptor = sparse_file(name, capacity + overhead(capacity), _header_size(capacity))
        os.pwrite(descriptor, np.array([capacity, capacity], np.int64).tobytes(), 0)
        self._map(descriptor)

    @classmethod
    def attach(cls, descriptor: int) -> Self:
        """The cache that a `Holder` has. Its descriptor's position is the holder's seat."""
        memory = cls.__new__(cls)
        memory._map(descriptor)
        return memory

    def _map(self, descriptor: int) -> None:
        self.file = SharedFile(descriptor, frees_pages=True)
        self.file.align()
        self._carved = 0
        self._state = self._carve((3,), np.int64).data
        self.capacity: int = self._state[_CAPACITY]
        self._start = _header_size(self.capacity)
        self.view = self.file.view[self._start :].toreadonly()
        self._page = HUGE_PAGE if self.capacity >= _LEAST_FOR_HUGE_PAGES else mmap.PAGESIZE
        self.block_size = math.ceil(self.capacity / _BLOCKS / self._page) * self._page
        blocks = math.ceil(self.capacity / self.block_size)
        self.generations = self._carve((blocks,), np.int64)
        self._spans = self._carve((blocks,), np.int64)
        """How many blocks the extent that starts at each one has. Writing this word makes or ends an extent."""
        self._fills = self._carve((blocks,), np.int64)
        self.usage = Usage(self._carve, blocks, self.block_size, os.lseek(descriptor, 0, os.SEEK_CUR))
        assert self._carved <= _FIXED_BYTES
        self.index = np.frombuffer(self.file.view[_FIXED_BYTES : self._start], np.uint64).reshape(-1, BUCKET)
        self._numbers = np.arange(blocks)
        self._latest = 0
        self._refused = (0, 0), MOST_BYTES
        """When a search last found no room, and for how many bytes. A full cache is asked for every sample."""
        self._writing = threading.Lock()  # Record locks do not keep a process's own threads apart.

    def _carve(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, self.file.view, self._carved)
        self._carved += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    @property
    def layout(self) -> int:
        return self._state[_LAYOUT]

    @property
    def used(self) -> int:
        return int(self._fills.sum())

    @property
    def limit(self) -> int:
        return self._state[_LIMIT]

    def has_room(self, size: int) -> bool:
        size += ALIGNMENT + -size % ALIGNMENT  # With an entry's header.
        state = self.used, self.layout
        if state[0] + size > self.limit or (state == self._refused[0] and size >= self._refused[1]):
            return False
        if self._room(self._latest) >= size or next(self._candidates(size), None) is not None:
            return True
        self._refused = state, size
        return False

    def append(self, size: int, write: Callable[[int], bool]) -> Place | None:
        """Set bytes aside if there is room, and have `write` fill them. They are kept if it returns true.

        It is given their offset, and uses `write_at` or `writable`.
        """
        size += -size % ALIGNMENT
        if self.used + size > self.limit or not self._writing.acquire(blocking=False):
            return None
        try:
            for first, span in self._candidates(size):
                with self._locked(first, span) as held:
                    if held and self._claim(first, span) and self._room(first) >= size:
                        return self._append_to(first, size, write)
        except OSError:  # The system has no page to give.
            pass
        finally:
            self._writing.release()
        return None

    def _append_to(self, first: int, size: int, write: Callable[[int], bool]) -> Place | None:
        self._latest, offset = first, first * self.block_size + int(self._fills[first])
        if self._page == HUGE_PAGE:
            stop = min(offset + size, self.capacity - self.capacity % HUGE_PAGE)
            self.file.prefer_huge_pages(self._start + offset, self._start + stop)
        if not write(offset):
            return None
        self._fills[first] += size
        self.usage.touch(offset)
        return Place(offset, int(self.generations[offset // self.block_size]))

    def write_at(self, offset: int, *parts: bytes | memoryview) -> bool:
        """A system call fills small pages without faulting on each and zeroing it."""
        return os.pwritev(self.file.descriptor, parts, self._start + offset) == sum(map(len, parts))

    @property
    def has_huge_pages(self) -> bool:
        """Only then is `writable` cheaper than a copy with `write_at`."""
        return self._page == HUGE_PAGE and self.file.gets_huge_pages

    def writable(self, offset: int, size: int) -> memoryview:
        """Its pages are made first, so that a lack of memory is an `OSError` and no SIGBUS."""
        start = self._start + offset
        os.posix_fallocate(self.file.descriptor, start, size)
        return self.file.view[start : start + size]

    def _room(self, first: int) -> int:
        size = min(int(self._spans[first]) * self.block_size, self.capacity - first * self.block_size)
        return size - int(self._fills[first])

    def _candidates(self, size: int) -> Iterator[tuple[int, int]]:
        """Extents that seem to have room, and then free runs. Each is its first block and its span."""
        if self._room(self._latest) >= size:
            yield self._latest, int(self._spans[self._latest])
        spans, starts = self._spans.copy(), self._numbers * self.block_size
        rooms = np.minimum(spans * self.block_size, self.capacity - starts) - self._fills
        for first in np.flatnonzero(rooms >= size).tolist():
            yield first, int(spans[first])
        wanted = max(size, min(_ENTRIES_PER_EXTENT * size, self.capacity // _LEAST_EXTENTS))
        span = math.ceil(wanted / self.block_size)
        edges = np.flatnonzero(np.diff(self._free_blocks(), prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            for first in range(start, stop, span):
                if min(stop * self.block_size, self.capacity) - first * self.block_size >= size:
                    yield first, min(span, stop - first)

    def _free_blocks(self) -> NDArray[np.bool_]:
        return np.maximum.accumulate(self._numbers + self._spans) <= self._numbers

    def _claim(self, first: int, span: int) -> bool:
        """Whether these locked blocks are an extent. They are made one if they are free."""
        if not self._spans[first] and self._free_blocks()[first : first + span].all():
            self._spans[first] = span
        return bool(self._spans[first] == span)

    def _locked(self, first: int, span: int) -> contextlib.AbstractContextManager[bool]:
        return self.file.locked(SEATS + first, span)  # The bytes before these stand for the seats.

    def set_limit(
        self, limit: int, is_living: Callable[[int], bool] = lambda seat: True, step: int = MOST_BYTES
    ) -> None:
        """Give back what is over the limit, or `step` bytes of it: first what is out of use, then the newest."""
        self._state[_LIMIT] = limit
        # A little slack, so that a full cache does not churn as free memory flutters.
        if self.used > limit + limit // 32:
            goal = max(limit, self.used - step)
            for first, _ in self._by_disuse(is_living):
                if self.used <= goal:  # Another server may be giving back too.
                    break
                self._free(first)

    def make_room(self, size: int, is_living: Callable[[int], bool]) -> None:
        """Free about `size` bytes, but only of extents that are largely out of use."""
        for first, disuse in self._by_disuse(is_living):
            if size <= 0 or disuse < _MOST_DISUSE:
                break
            size -= self._free(first)

    def _by_disuse(self, is_living: Callable[[int], bool]) -> list[tuple[int, float]]:
        """Each extent, with the share of its entries that are out of use."""
        firsts = np.flatnonzero(self._spans)
        in_use, out_of_use = (np.add.reduceat(counts, firsts) for counts in self.usage.census(is_living))
        disuse = 1 - in_use / np.maximum(1, in_use + out_of_use)
        order = np.argsort(disuse, kind="stable")[::-1]
        return list(zip(firsts[order].tolist(), disuse[order].tolist(), strict=True))

    def _free(self, first: int) -> int:
        span = int(self._spans[first])
        with self._locked(first, max(1, span)) as held:
            if not (held and span and self._spans[first] == span):
                return 0
            blocks, freed = slice(first, first + span), int(self._fills[first])
            self.generations[blocks] += 1
            # Two processes may be here at once, so counting could give both the same number.
            self._state[_LAYOUT] = int.from_bytes(os.urandom(7))
            self.usage.forget(blocks)
            start = self._start + first * self.block_size
            self.file.give_back(start, min(start + span * self.block_size, len(self.file.view)))
            self._fills[first] = 0
            self._spans[first] = 0
            return freed
