"""Memory that the server's processes share. It has no name, so it cannot leak, and it is never /dev/shm."""

import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class SharedFile:
    """A sparse mapped file: only pages that have been written take memory."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0)
        self.view = memoryview(self._map)

    @classmethod
    def create(cls, name: str, size: int) -> "SharedFile":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create(f"loader-server-{name}")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, max(size, mmap.PAGESIZE))
        return cls(descriptor)

    def give_back(self, start: int, stop: int) -> None:
        """Free the whole pages in a range. Without memfd they are file pages, which the system reclaims."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop > start and hasattr(mmap, "MADV_REMOVE"):
            self._map.madvise(mmap.MADV_REMOVE, start, stop - start)


def shared_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array whose writes are seen by every process forked after it was made."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize)))
