"""Which parts of the shared memory for finished samples are lent out. Only the server allocates there."""

import bisect

_GRAIN = 4096
NO_SLAB = slice(0, 0)


class Arena:
    """Best fit, so the untouched end is used last and the pages in use stay few and warm."""

    def __init__(self, size: int) -> None:
        self._free: list[tuple[int, int]] = []
        """The length and start of each free range, sorted."""
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._dirty: set[int] = set()
        """The starts of the free ranges that may hold pages."""
        self._touched = 0
        self._add(0, size - size % _GRAIN, dirty=False)

    def lend(self, size: int) -> slice:
        """A slab of at least `size` bytes, or an empty one if there is no room."""
        size += -size % _GRAIN
        fitting = bisect.bisect_left(self._free, (size, 0))
        if not size or fitting == len(self._free):
            return NO_SLAB
        _, start = self._free[fitting]
        dirty = start in self._dirty
        self._add(start + size, self._remove(start), dirty)
        self._touched = max(self._touched, start + size)
        return slice(start, start + size)

    def shrink(self, slab: slice, size: int) -> slice:
        stop = slab.start + size + -size % _GRAIN
        self.take_back(slice(stop, slab.stop))
        return slice(slab.start, stop)

    def take_back(self, slab: slice) -> None:
        start, stop = slab.start, slab.stop
        if start == stop:
            return
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if stop in self._stop_of:
            stop = self._remove(stop)
        self._add(start, stop, dirty=True)

    def take_surplus(self, keep: int) -> list[tuple[int, int]]:
        """The free ranges whose pages the caller must now give back: all but the first `keep` bytes."""
        ranges = []
        for start in sorted(self._dirty):
            stop = min(self._stop_of[start], self._touched)
            kept = max(0, min(keep, stop - start))
            keep -= kept
            if start + kept < stop:
                ranges.append((start + kept, stop))
            if not kept:
                self._dirty.remove(start)
        return ranges

    def _add(self, start: int, stop: int, dirty: bool) -> None:
        if start == stop:
            return
        bisect.insort(self._free, (stop - start, start))
        self._stop_of[start], self._start_of[stop] = stop, start
        if dirty:
            self._dirty.add(start)

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        self._dirty.discard(start)
        del self._free[bisect.bisect_left(self._free, (stop - start, start))]
        return stop
