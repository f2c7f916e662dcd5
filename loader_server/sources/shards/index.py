"""Where each image of one shard lies, and how that is saved under `cache.dir`.

Images that cannot be read in place, because their shard is compressed, are first copied to a flat file.
"""

import contextlib
import fcntl
import itertools
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack

from loader_protocol.hashing import digest
from loader_server.cache.records import verified, wait_for_lock, with_checksum, write_all
from loader_server.errors import ServerError
from loader_server.runtime.logs import log

VERSION = 2
MAX_FILE_BYTES = 1 << 30
"""For one file inside a shard or an archive."""
_STALLED_SECONDS = 600


@dataclass
class ShardIndex:
    names: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    """As the shard has them. None for a sample without."""
    classes: list[str] = field(default_factory=list)
    copied: bool = False
    """The offsets are those of the flat copy."""
    places: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """The offsets and lengths of each further field that is read with the image."""
    cells: dict[str, list[Any]] = field(default_factory=dict)
    """The values of the other fields."""
    field_classes: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, place: tuple[int, int], label: object) -> None:
        self.names.append(name)
        self.offsets.append(place[0])
        self.lengths.append(place[1])
        self.labels.append(label)


class FlatCopy:
    """Images end to end, each with a checksum. Several threads may add to it."""

    def __init__(self, descriptor: int, folder: str | Path) -> None:
        self.descriptor = descriptor
        self._folder, self._end, self._lock = folder, 0, threading.Lock()

    def add(self, image: bytes) -> tuple[int, int]:
        record = with_checksum(image)
        with self._lock:
            start, self._end = self._end, self._end + len(record)
        try:
            write_all(self.descriptor, record, start)
        except OSError as error:
            raise _no_room(self._folder, error) from None
        return start, len(record)


class SavedIndex:
    """One shard's files in the cache. Any that is damaged, out of date or of another version is made again."""

    def __init__(self, cache_dir: Path, identity: object, file_version: str) -> None:
        self._folder = cache_dir / f"indexes-{VERSION}" / digest(identity)
        self.index_path = self._folder / f"{file_version}.index"
        self.copy_path = self._folder / f"{file_version}.images"

    def load(self) -> ShardIndex | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            packed = verified(self.index_path.read_bytes()) or b""
            index = ShardIndex(**msgpack.unpackb(packed, unicode_errors="surrogateescape"))
            places = itertools.chain(zip(index.offsets, index.lengths, strict=True), *index.places.values())
            end = max(map(sum, places), default=0)
            if not index.copied or self.copy_path.stat().st_size >= end:
                return index
        return None

    def build(self, scan: Callable[[FlatCopy], ShardIndex]) -> ShardIndex:
        with contextlib.ExitStack() as stack:
            try:
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
                self._lock(stack.enter_context(open(self._folder / "lock", "ab")).fileno())
                if index := self.load():
                    return index
                for old in self._folder.glob("*.*"):
                    old.unlink()
                copy = stack.enter_context(open(self.copy_path, "wb"))
            except OSError as error:
                raise _no_room(self._folder, error) from None
            try:
                index = scan(FlatCopy(copy.fileno(), self._folder))
            except BaseException:
                self.copy_path.unlink()
                raise
            self._save(index, copy.fileno())
        return index

    def _lock(self, descriptor: int) -> None:
        """Waits for another server that is indexing this shard, for as long as its copy grows."""
        if wait_for_lock(fcntl.flock, descriptor, 0):
            return
        log.info("Waiting for another process that is writing an index in %s.", self._folder)
        last_size = None
        while (size := self.copy_path.stat().st_size if self.copy_path.exists() else 0) != last_size:
            if wait_for_lock(fcntl.flock, descriptor, _STALLED_SECONDS):
                return
            last_size = size
        raise ServerError(f"another process has held {self._folder} for {_STALLED_SECONDS} s. End it.")

    def _save(self, index: ShardIndex, copy: int) -> None:
        try:
            os.fsync(copy)  # The index vouches for the copy, so it must not reach the disk first.
            packed = msgpack.packb(vars(index), unicode_errors="surrogateescape", default=str)
            self.index_path.write_bytes(with_checksum(packed))
        except OSError as error:
            log.warning("Cannot save an index in %s: %s. Going on without.", self._folder, error.strerror)


def temporary_copy() -> FlatCopy:
    """It has no name, so it goes with the server. /tmp is often memory, and /var/tmp is not."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    try:
        folder = "/var/tmp" if on_disk else tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=folder) as file:
            return FlatCopy(os.dup(file.fileno()), folder)
    except OSError as error:
        raise _no_room("the temporary folder", error) from None


def _no_room(folder: str | Path, error: OSError) -> ServerError:
    return ServerError(
        f"cannot write to {folder}: {error.strerror}. Set cache.dir to a folder that has room."
    )
