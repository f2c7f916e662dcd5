"""A real memory limit or a slow disk for one run, in a cgroup made for it inside our own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


class NotAllowed(Exception):
    """This user or system cannot have such a cgroup."""


@contextmanager
def limited(folder: Path, memory: int, read_rate: int) -> Iterator[list[Path]]:
    """Yields the files to which a process writes its id to come under the limits. 0 is no limit.

    `read_rate` is in bytes a second, from the disk that holds `folder`. All members must have ended by the exit.
    """
    made: list[Path] = []

    def make(controller: str, v1: tuple[str, object], v2: tuple[str, object]) -> None:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = {name: path for _, name, path in (line.split(":", 2) for line in lines)}
        hierarchy, (file, value) = (controller, v1) if controller in own else ("", v2)
        parent = _ROOT / hierarchy / own.get(hierarchy, "").lstrip("/")
        if not made or made[-1].parent != parent:
            made.append(Path(tempfile.mkdtemp(prefix="benchmark-", dir=parent)))
        with (made[-1] / file).open("r+") as control:
            control.write(str(value))

    try:
        try:
            if memory:
                make("memory", ("memory.limit_in_bytes", memory), ("memory.max", memory))
            if read_rate:
                disk = _disk(folder)
                v1 = ("blkio.throttle.read_bps_device", f"{disk} {read_rate}")
                make("blkio", v1, ("io.max", f"{disk} rbps={read_rate}"))
        except OSError as error:
            raise NotAllowed(
                f"a cgroup with this limit cannot be made here ({error.strerror}). It takes root on Linux, "
                "and with cgroup v2 a controller that is enabled for the children of our own cgroup"
            ) from None
        yield [group / "cgroup.procs" for group in made]
    finally:
        for group in made:
            group.rmdir()


def _disk(folder: Path) -> str:
    """The device numbers of the whole disk, since a partition cannot be throttled."""
    number = folder.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    return ((device.parent if (device / "partition").exists() else device) / "dev").read_text().strip()
