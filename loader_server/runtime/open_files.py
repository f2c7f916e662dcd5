"""Gives each worker a position of its own in the files that the user's code left open.

A fork shares each descriptor's offset, so one worker's `seek` would move another's `read`.
"""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from stat import S_ISREG

import psutil

from loader_server.runtime.inputs import opens


@contextlib.contextmanager
def reopened_after_fork() -> Iterator[None]:
    """Applies to the files that are opened for reading inside the block, those without a name included."""
    before = _open_files()
    yield
    if opened := [(each, stat) for each, stat in _open_files().items() if not _is(stat, before.get(each))]:
        paths = {file.fd: file.path for file in psutil.Process().open_files()}
        for descriptor, stat in opened:
            path = paths.get(descriptor, "")
            with contextlib.suppress(OSError):  # Another thread may have closed it.
                if path and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                    opens.report(path, "read by a library")
            os.register_at_fork(after_in_child=functools.partial(_reopen, path, descriptor, stat))


def descriptors() -> dict[int, os.stat_result]:
    """All that are open in this process."""
    found = {}
    for descriptor in map(int, os.listdir(b"/proc/self/fd" if psutil.LINUX else b"/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            found[descriptor] = os.fstat(descriptor)
    return found


def _open_files() -> dict[int, os.stat_result]:
    return {descriptor: stat for descriptor, stat in descriptors().items() if S_ISREG(stat.st_mode)}


def _is(stat: os.stat_result, other: os.stat_result | None) -> bool:
    return other is not None and os.path.samestat(stat, other)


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
