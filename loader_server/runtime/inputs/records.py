"""Files and folders as they were when they were read."""

import ast
import contextlib
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

Version = tuple[int, int, int]
"""Size, modification time and change time."""
MISSING: Version = (-1, 0, 0)

_WRITING_NANOSECONDS = 200_000_000
_GROWTH = 1 << 20
"""A file that has grown by more than this is not read to see whether only comments were added."""


def file_version(path: str) -> Version:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def local_version(path: str, stat: os.stat_result | None = None) -> bytes:
    """Tells this file as it is now from all others, and from its other states."""
    stat = stat or os.stat(path)
    return os.fsencode(path) + struct.pack("qqq", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def is_being_written(path: str) -> bool:
    return abs(time.time_ns() - file_version(path)[2]) < _WRITING_NANOSECONDS


class FileRecord(NamedTuple):
    path: str
    version: Version
    digest: str = ""
    """Of what it held, for a small file. Saving it unchanged is then no edit, and nor is a comment in code."""
    content: bytes | None = None

    @classmethod
    def of(cls, path: str, most_bytes: int) -> "FileRecord":
        version = file_version(path)  # Before the read, so that an edit during it shows later.
        if 0 <= version[0] <= most_bytes:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                content = file.read()
                return cls(path, version, _digest(path, content), content)
        return cls(path, version)

    def has_changed(self) -> bool:
        now = file_version(self.path)
        if not self.digest:
            return now[:2] != self.version[:2]
        return now != self.version and self.of(self.path, self.version[0] + _GROWTH).digest != self.digest


class Listing(NamedTuple):
    folder: str
    version: Version
    packed: bytes
    """The names, compressed. A subfolder's ends in a slash, if the listing told."""
    counted: bool = True
    """Whether new trainers are told of files that have come or gone."""

    @classmethod
    def of(cls, folder: str, version: Version, names: Iterable[str]) -> "Listing":
        return cls(folder, version, zlib.compress(os.fsencode("\0".join(names)), 1))

    @property
    def names(self) -> list[str]:
        text = os.fsdecode(zlib.decompress(self.packed))
        return text.split("\0") if text else []


@dataclass
class Inputs:
    files: dict[str, FileRecord] = field(default_factory=dict)
    listings: dict[tuple[str, str], Listing] = field(default_factory=dict)
    """By the function that made it, and the folder."""
    written: set[str] = field(default_factory=set)
    """The build's own output, such as a log or a cache, which is no input even if it is read."""
    kept_bytes: int = 0

    @classmethod
    def union(cls, parts: Iterable["Inputs"]) -> "Inputs":
        whole = cls()
        for part in parts:
            whole.update(part)
        return whole

    def update(self, later: "Inputs") -> None:
        self.written |= later.written
        self.files = {path: f for path, f in (later.files | self.files).items() if path not in self.written}
        self.listings |= later.listings

    def changed_files(self) -> Iterator[FileRecord]:
        return filter(FileRecord.has_changed, self.files.values())


def _digest(path: str, content: bytes) -> str:
    if path.endswith(".py"):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            content = ast.dump(ast.parse(content)).encode()
    return xxhash.xxh3_64_hexdigest(content)
