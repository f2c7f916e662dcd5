"""Gives each loader a position of its own in the files that the user's code left open.

A fork shares each descriptor's offset, so one loader's `seek` would move another's `read`.
"""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def reopened_after_fork() -> Iterator[None]:
    """Applies to the files that are opened for reading inside the block."""
    before = _open_files()
    yield
    for path, descriptor in _open_files() - before:
        os.register_at_fork(after_in_child=functools.partial(_reopen, path, descriptor, os.fstat(descriptor)))


def _open_files() -> set[tuple[str, int]]:
    return {(file.path, file.fd) for file in psutil.Process().open_files()}


def _reopen(path: str, descriptor: int, then: os.stat_result) -> None:
    with contextlib.suppress(OSError):  # It may have been closed since.
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & os.O_ACCMODE == os.O_WRONLY or not os.path.samestat(os.fstat(descriptor), then):
            return
        # On Linux this link reaches the same file even after it has been moved or replaced.
        link = f"/proc/self/fd/{descriptor}"
        fresh = os.open(link if os.path.exists(link) else path, flags & (os.O_ACCMODE | os.O_APPEND))
        os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(fresh, descriptor, inheritable=False)
        os.close(fresh)
