"""Holding the memory cache that a user's servers share, and deciding how large it is.

The cache is an anonymous file, so it ends with the last process that has it open. Each holder leaves a symbolic
link to its own descriptor, `/proc/PID/fd/N`, in the user's private folder, and the next opens the file through
any link that is still good. No holder is special: each one governs, and none waits for another.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from loader_protocol.addresses import AccessError, private_folder
from loader_protocol.hashing import digest
from loader_server.cache.memory import FORMAT, MOST_BYTES, MemoryCache, overhead
from loader_server.cache.records import wait_for_lock
from loader_server.cache.usage import SEATS
from loader_server.runtime import machine, shared_memory
from loader_server.runtime.logs import log

GROUP_VARIABLE = "LOADER_SERVER_CACHE_GROUP"
_SHARE = 0.5
_RESERVE = 0.25
"""With `auto`, this share of the memory is always left free for trainers to grow into."""
_GOVERN_SECONDS = 0.1
_STEP = 1 << 30
"""The most that is freed in one go, since the server's loop waits for it."""
_STEPS = 8
"""Each time that entries give way, every worker computes its chunk again. So they do in a few large steps."""
_LOCK_SECONDS = 2.0


def hold_memory_cache(setting: int | Literal["auto"]) -> "Holder | None":
    """Join the cache of this user's servers with the same setting, or begin it. None if there is to be none."""
    most = int(_SHARE * machine.memory().total) if setting == "auto" else setting
    wanted = min(most, MOST_BYTES)
    room = shared_memory.room_for(overhead(wanted) + wanted)
    capacity = max(0, room - overhead(min(room, wanted)))
    if capacity < wanted:
        log.warning(
            "`ulimit -v`, `ulimit -f` or, on macOS, the room in TMPDIR holds the memory cache to %s bytes.",
            f"{capacity:,}",
        )
    try:
        return Holder(capacity, setting == "auto") if capacity else None
    except OSError as error:
        log.warning("There is no memory cache, since it cannot be made: %s.", error.strerror)
        return None


class Attached:
    """The memory cache, through the descriptor of a `Holder` in another process."""

    def __init__(self, descriptor: int) -> None:
        self.memory, self.descriptor = MemoryCache.attach(descriptor), descriptor

    def govern(self) -> None:
        """The holder does that."""

    def close(self) -> None:
        os.close(self.descriptor)
        del self.memory  # Its mapping has the file open too.


class Holder(Attached):
    """It belongs to a server's long-lived process, which calls `govern` at least a few times a second.

    Any process that is given `descriptor` attaches with `MemoryCache.attach`. A process has one holder at
    most, since its record locks are all one owner's.
    """

    def __init__(self, capacity: int, auto: bool) -> None:
        self._auto, self._governed = auto, 0.0
        self._link: Path | None = None
        kind = FORMAT, auto, capacity, machine.memory_limiters(), os.environ.get(GROUP_VARIABLE, "")
        name = f"cache-{digest(repr(kind))}"
        with _registry() as links:
            for link in _living(links) if links else ():
                if (found := shared_memory.reopen(link, name)) is not None:
                    if self._take_seat(MemoryCache.attach(found)):
                        break
                    os.close(found)
            else:
                self._take_seat(MemoryCache(capacity, name))
            if links:
                with contextlib.suppress(OSError):  # On a full disk, later servers have their own.
                    own = links.with_name(f"{links.name}-{os.getpid()}-{self.descriptor}")
                    own.unlink(missing_ok=True)
                    own.symlink_to(f"/proc/{os.readlink('/proc/self')}/fd/{self.descriptor}")
                    self._link = own
        self.govern()

    def _take_seat(self, memory: MemoryCache) -> bool:
        """A lock on the seat's byte shows the others that this server lives."""
        seat = next((seat for seat in range(SEATS) if memory.file.try_lock(seat)), None)
        if seat is None:
            return False
        self.memory, self.descriptor, self._seat = memory, memory.file.descriptor, seat
        os.lseek(self.descriptor, seat, os.SEEK_SET)
        memory.usage.join(seat)
        return True

    def govern(self) -> None:
        """Follow the machine's free memory, and let entries that are out of use give way."""
        if time.monotonic() < self._governed + _GOVERN_SECONDS:
            return
        self._governed, memory = time.monotonic(), self.memory
        if self._auto:
            limit = min(memory.capacity, machine.memory().allowance(memory.used, _SHARE, _RESERVE))
            memory.set_limit(limit, self._is_living, _STEP)
        if memory.usage.wants_room():
            memory.make_room(min(_STEP, max(1, memory.limit // _STEPS)), self._is_living)

    def _is_living(self, seat: int) -> bool:
        if seat == self._seat:
            return True
        with self.memory.file.locked(seat, shared=True) as vacant:
            return not vacant

    def close(self) -> None:
        if self._link:
            with contextlib.suppress(OSError):
                self._link.unlink()
        super().close()

    def __getstate__(self) -> dict[str, object]:
        """For this process after an exec, if it leaves all of the file's descriptors open, and so its lock."""
        return {name: value for name, value in vars(self).items() if name != "memory"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.memory = MemoryCache.attach(self.descriptor)


def _living(links: Path) -> list[Path]:
    """The links that lead somewhere. Those of servers that were killed are removed."""
    found = set(links.parent.glob(f"{links.name}-*"))
    living = set(filter(os.path.exists, found))
    for link in found - living:
        with contextlib.suppress(OSError):
            link.unlink()
    return sorted(living)


@contextlib.contextmanager
def _registry() -> Iterator[Path | None]:
    """How the paths of the links begin, or None where descriptors cannot be reached through /proc.

    Its folder is locked, so that servers which start together make one cache. One that is frozen with the lock
    delays the others, but does not stop them.
    """
    try:
        # The folder may be shared with other hosts and containers, whose process ids mean nothing here.
        place = Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino
        folder = private_folder()
        descriptor = os.open(folder, os.O_RDONLY)
    except (OSError, AccessError):
        yield None
        return
    try:
        with contextlib.suppress(OSError):  # This file system has no locks.
            wait_for_lock(fcntl.flock, descriptor, _LOCK_SECONDS)
        yield folder / f"memory-{digest(repr(place))}"
    finally:
        os.close(descriptor)
