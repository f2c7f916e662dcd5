"""Memory that the server's processes share. It has no name, so it cannot leak, and it is never /dev/shm."""

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from loader_server.errors import ServerError
from loader_server.runtime import machine

# conda's Python is built against a libc that is too old to offer these, but it runs on one that does.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
_MFD_CLOEXEC = 1
_MADV_REMOVE = 9

_MOST_RESERVED = 256 << 20
_RESERVING_STEP = 1 << 20
_SHARE_OF_FREE = 0.25


def anonymous_file(name: str) -> int:
    """The descriptor of an empty file with no path: memory on Linux, and in the temporary folder elsewhere."""
    if _memfd_create is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _memfd_create(f"loader-server-{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedFile:
    """A mapped file. Where that is safe it is sparse: only pages that have been written take memory."""

    def __init__(self, descriptor: int, *, frees_pages: bool = False) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0) if os.fstat(descriptor).st_size else None
        self._frees_pages = frees_pages
        self.view = memoryview(self._map or bytearray())

    @classmethod
    def create(cls, name: str, size: int, *, mapped_writes: bool = True) -> "SharedFile":
        """A file of `size` bytes, or of as many as the limits allow, which may be none.

        A write through `view` to a page that the system cannot supply is fatal (SIGBUS). So where a full
        folder or strict overcommit could refuse a page, the file is small and has all its pages from the start.
        A caller that only writes with `os.pwrite`, which fails cleanly, says `mapped_writes=False`.
        """
        descriptor, size = anonymous_file(name), machine.mappable(size)
        if _memfd_create is None:
            folder = os.fstatvfs(descriptor)
            size = min(size, int(_SHARE_OF_FREE * folder.f_bavail * folder.f_frsize))
        if mapped_writes and (_memfd_create is None or machine.commit_limit()):
            _reserve(descriptor, min(size, _MOST_RESERVED, int(_SHARE_OF_FREE * machine.memory().free)))
            return cls(descriptor)
        os.ftruncate(descriptor, size)
        return cls(descriptor, frees_pages=_memfd_create is not None)

    def give_back(self, start: int, stop: int) -> None:
        """Free the whole pages in a range, unless they are reserved or are a disk's, which the system reclaims."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop > start and self._map and self._frees_pages:
            self._map.madvise(_MADV_REMOVE, start, stop - start)


def _reserve(descriptor: int, size: int) -> None:
    """Grow an empty file to `size` with real zeros, or as far as there is room."""
    with contextlib.suppress(OSError):
        for start in range(0, size, _RESERVING_STEP):
            os.write(descriptor, bytes(min(_RESERVING_STEP, size - start)))


def shared_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array whose writes are seen by every process forked after it was made."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, size))
    except OSError as error:
        raise ServerError(
            f"Cannot map {size:,} bytes for an index: {error.strerror}. Raise `ulimit -v`, or free some memory."
        ) from None
