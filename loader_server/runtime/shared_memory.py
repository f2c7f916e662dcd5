"""Memory that the server's processes share. It has no name, so it cannot leak, and it is never /dev/shm."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from loader_server.errors import ServerError
from loader_server.runtime import machine

# conda's Python is built against a libc that is too old to offer these, but it runs on one that does.
_libc = ctypes.CDLL(None, use_errno=True)
_memfd_create = getattr(_libc, "memfd_create", None)
_MFD_CLOEXEC = 1
_MADV_REMOVE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 9, 23, 25
_MAP_FIXED = 0x10

HUGE_PAGE = 2 << 20
_PREFIX = "loader-server-"

_MOST_RESERVED = 256 << 20
_RESERVING_STEP = 1 << 20
_SHARE_OF_FREE = 0.25


def anonymous_file(name: str) -> int:
    """The descriptor of an empty file with no path: memory on Linux, and in the temporary folder elsewhere."""
    if _memfd_create is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _memfd_create(f"{_PREFIX}{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return descriptor


class SharedFile:
    """A mapped file. Where that is safe it is sparse: only pages that have been written take memory."""

    def __init__(self, descriptor: int, *, frees_pages: bool = False) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0) if os.fstat(descriptor).st_size else None
        self._frees_pages = frees_pages
        self.view = memoryview(self._map or bytearray())
        self._skew = 0
        """Where in the mapping the file begins."""
        self._wait = self._back_off = 0

    @classmethod
    def create(cls, name: str, size: int) -> "SharedFile":
        """A file of `size` bytes to write through `view`, or of as many as the limits allow, which may be none.

        Where a page could be refused, the file is small and has all its pages from the start.
        """
        descriptor, size = anonymous_file(name), room_for(size)
        if _may_refuse_pages():
            _reserve(descriptor, min(size, _MOST_RESERVED, int(_SHARE_OF_FREE * machine.memory().free)))
            return cls(descriptor)
        os.ftruncate(descriptor, size)
        return cls(descriptor, frees_pages=True)

    def give_back(self, start: int, stop: int) -> None:
        """Free the whole pages in a range, unless they are reserved or are a disk's, which the system reclaims."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop > start and self._map and self._frees_pages and _memfd_create:
            self._map.madvise(_MADV_REMOVE, self._skew + start, stop - start)

    def align(self) -> None:
        """Move `view` to where it can have huge pages. That takes the last `HUGE_PAGE` bytes off it."""
        size = len(self.view) - HUGE_PAGE
        if _memfd_create:
            address = np.frombuffer(self.view, np.uint8).ctypes.data
            self._skew = -address % HUGE_PAGE
            place = ctypes.c_void_p(address + self._skew), ctypes.c_size_t(size)
            access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            if _libc.mmap(*place, *access, self.descriptor, ctypes.c_long(0)) == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.view = self.view[self._skew : self._skew + size]

    @property
    def gets_huge_pages(self) -> bool:
        return bool(_memfd_create and not self._back_off)

    def prefer_huge_pages(self, start: int, stop: int) -> None:
        """Ask for each huge page that begins in a range which is about to be written, and holds nothing yet.

        One costs a fraction of as many small pages: to get, to map in each new worker, and to free. Linux gives
        them from 6.1 on. A refusal can be slow, when memory is fragmented, so each one doubles a pause.
        """
        if not (self._map and _memfd_create):
            return
        for page in range(start + -start % HUGE_PAGE, stop, HUGE_PAGE):
            if self._wait:
                self._wait -= 1
                continue
            try:
                os.pwrite(self.descriptor, b"\0", page)  # Linux makes no huge page of a hole.
                self._map.madvise(_MADV_COLLAPSE, self._skew + page, HUGE_PAGE)
                self._back_off //= 2
            except OSError:
                self._wait = self._back_off = 2 * self._back_off + 1

    def try_lock(self, start: int, length: int = 1, *, shared: bool = False) -> bool:
        """A record lock, which ends when its process does, or closes any descriptor of the file."""
        try:
            fcntl.lockf(
                self.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, length, start
            )
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def locked(self, start: int, length: int = 1, *, shared: bool = False) -> Iterator[bool]:
        """Says whether it got the lock."""
        held = self.try_lock(start, length, shared=shared)
        try:
            yield held
        finally:
            if held:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, length, start)


def populate(array: NDArray[np.uint8]) -> None:
    """Map shared pages that are about to be written in one call, which saves a fault each. From Linux 5.14."""
    if _memfd_create:
        skew = array.ctypes.data % mmap.PAGESIZE
        place = ctypes.c_void_p(array.ctypes.data - skew), ctypes.c_size_t(array.nbytes + skew)
        _libc.madvise(*place, _MADV_POPULATE_WRITE)


def room_for(size: int) -> int:
    """As much of `size` as the limits let one shared file have."""
    if _memfd_create is None:
        folder = os.statvfs(tempfile.gettempdir())
        size = min(size, int(_SHARE_OF_FREE * folder.f_bavail * folder.f_frsize))
    return machine.mappable(size)


def sparse_file(name: str, size: int, header: int) -> int:
    """A file whose `header` bytes may be written through a mapping, and the rest only with `os.pwrite`."""
    descriptor = anonymous_file(name)
    if _may_refuse_pages():
        _reserve(descriptor, header)
        if os.lseek(descriptor, 0, os.SEEK_CUR) < header:
            os.close(descriptor)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.lseek(descriptor, 0, os.SEEK_SET)
    os.ftruncate(descriptor, size)
    return descriptor


def reopen(link: Path, name: str) -> int | None:
    """A new descriptor of what a link into /proc leads to, if that is this user's anonymous file of that name."""
    with contextlib.suppress(OSError):
        # The process id may be another's by now, and the file a pipe or a device. This opens nothing yet.
        handle = os.open(link, os.O_PATH)
        try:
            path = f"/proc/self/fd/{handle}"
            named = os.readlink(path) == f"/memfd:{_PREFIX}{name} (deleted)"
            if named and os.fstat(handle).st_uid == os.geteuid():
                return os.open(path, os.O_RDWR)
        finally:
            os.close(handle)
    return None


def _may_refuse_pages() -> bool:
    """A full folder or strict overcommit can. A write to such a page through a mapping is fatal (SIGBUS)."""
    return _memfd_create is None or machine.commit_limit() is not None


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
