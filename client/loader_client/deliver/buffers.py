"""Host memory for batches, used again once the trainer has dropped every view of it."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALL = 1 << 20
_SPARE = 4
_LARGEST_KEPT = (32 << 20) - (64 << 10)
_ALIGNMENT = 64


class Buffers:
    """Fresh memory of a batch's size costs a page fault every 4 kB, which is more than filling it."""

    def __init__(self) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE)
        # glibc keeps up to twice the largest block ever freed. Without this it would hand the memory of
        # received frames back to the system after every batch, and fault it in again for the next.
        np.empty(_LARGEST_KEPT, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array to hand to `torch.from_numpy` as it is: its memory is reused when this object dies."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        memory = self._take(size + _ALIGNMENT)
        array: NDArray[Any] = np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._free)):  # Other threads only ever add.
            memory = self._free.pop()
            if size <= len(memory) < 2 * size:
                return memory
            self._free.appendleft(memory)
        return np.empty(size, np.uint8)
