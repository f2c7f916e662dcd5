"""Which parts of the shared memory for finished samples are lent out. Only the front allocates there."""

import bisect

_GRAIN = 4096
NO_SLAB = slice(0, 0)


class Arena:
    """First fit from the lowest address, so that the pages in use stay few and warm."""

    def __init__(self, size: int) -> None:
        self._free = [(0, size - size % _GRAIN)]
        self._touched = 0

    def lend(self, size: int) -> slice:
        """A slab of at least `size` bytes, or an empty one if there is no room."""
        size += -size % _GRAIN
        for number, (start, stop) in enumerate(self._free if size else ()):
            if stop - start >= size:
                self._free[number : number + 1] = [(start + size, stop)] if stop - start > size else []
                self._touched = max(self._touched, start + size)
                return slice(start, start + size)
        return NO_SLAB

    def shrink(self, slab: slice, size: int) -> slice:
        stop = slab.start + size + -size % _GRAIN
        self.take_back(slice(stop, slab.stop))
        return slice(slab.start, stop)

    def take_back(self, slab: slice) -> None:
        start, stop = slab.start, slab.stop
        if start == stop:
            return
        first = last = bisect.bisect(self._free, (start, stop))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == stop:
            stop = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, stop)]

    def surplus(self, keep: int) -> list[tuple[int, int]]:
        """The free ranges that may hold pages, apart from the first `keep` bytes of them."""
        ranges = []
        for start, stop in self._free:
            stop = min(stop, self._touched)
            kept = max(0, min(keep, stop - start))
            keep -= kept
            if start + kept < stop:
                ranges.append((start + kept, stop))
        return ranges
