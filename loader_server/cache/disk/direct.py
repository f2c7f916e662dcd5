"""Files that bypass the page cache, where the file system can, and the aligned memory that they need.

Pixels are read once an epoch. In the page cache they would cost a copy, and push out what is read more often.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

BLOCK = 4096
"""Offsets, sizes and addresses are multiples of this."""

Buffer = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_SMALLEST, _LARGEST_KEPT = 16 << 10, 16 << 20
_MOST_FREE = 16 << 20
"""Of each size."""


class File:
    """It is closed once nothing refers to it, so never under a read in another thread."""

    def __init__(self, name: str, flags: int, folder: "File | None" = None) -> None:
        inside = folder.descriptor if folder else None
        self.descriptor: int = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=inside)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    @property
    def size(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    def uncached(self) -> "File":
        try:
            if hasattr(os, "O_DIRECT"):
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            else:
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        return self


def blocks(size: int) -> int:
    return size + -size % BLOCK


def aligned(size: int) -> memoryview:
    """In huge pages, which the kernel pins and hands to the disk in far fewer pieces."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(memory)[start : start + size]


class Buffers:
    """Fresh memory costs more than the read that fills it. A buffer is reused once no view of it is left."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._lent: dict[int, tuple[weakref.ref[Buffer], memoryview]] = {}

    def take(self, size: int) -> Buffer:
        if size > _LARGEST_KEPT:
            return np.frombuffer(aligned(size), np.uint8)
        length = max(_SMALLEST, 1 << (size - 1).bit_length())
        try:
            piece = self._free[length].pop()
        except IndexError:
            whole = aligned(max(length, _HUGE_PAGE))
            piece, *others = (whole[start : start + length] for start in range(0, len(whole), length))
            self._free[length] += others
        buffer = np.frombuffer(piece, np.uint8, size)
        reference = weakref.ref(buffer, self._take_back)
        self._lent[id(reference)] = reference, piece
        return buffer

    def _take_back(self, reference: object) -> None:
        piece = self._lent.pop(id(reference))[1]
        if len(free := self._free[len(piece)]) * len(piece) < _MOST_FREE:
            free.append(piece)
