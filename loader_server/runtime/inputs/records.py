"""Files and folders as they were when they were read, and how they have changed since."""

import ast
import contextlib
import os
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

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
    return path.encode(errors="surrogatepass") + struct.pack(
        "qqq", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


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


class Scan:
    """Stands in for what `os.scandir` returns, and reports the names once all have been seen."""

    def __init__(self, entries: Any, record: Callable[[list[str]], None]) -> None:
        self.close = entries.close
        self._entries = self._recorded(entries, record)

    def __iter__(self) -> Iterator[Any]:
        return self._entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _recorded(entries: Iterable[Any], record: Callable[[list[str]], None]) -> Iterator[Any]:
        names = []
        for entry in entries:
            try:
                names.append(f"{entry.name}/" if entry.is_dir() else entry.name)
            except OSError:  # A link to itself.
                names.append(entry.name)
            yield entry
        record(names)


class RecordedEntry:
    """Stands in for an `os.DirEntry`, of a file that may be gone."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self._is_folder = name.rstrip("/"), name.endswith("/")
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_folder and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._is_folder and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


def count_changes(listings: Iterable[Listing], extensions: tuple[str, ...]) -> tuple[int, int, str]:
    """How many files have been added and removed, and one of them.

    Files count if they have one of these extensions, or the one that is commonest in their folder.
    """
    added, removed, example = 0, 0, ""
    for folder, listing in {each.folder: each for each in listings if each.counted}.items():
        if file_version(folder) == listing.version:
            continue
        then, now = {name.rstrip("/") for name in listing.names}, set[str]()
        with contextlib.suppress(OSError):
            now = set(os.listdir(folder))
        usual = Counter(filter(None, (os.path.splitext(name)[1].lower() for name in then))).most_common(1)
        wanted = (*extensions, *(extension for extension, count in usual if count > 1 and extension != ".py"))
        new = [path for name in now - then for path in _files_at(os.path.join(folder, name))]
        gone = [os.path.join(folder, name) for name in then - now]
        new, gone = ([path for path in paths if _counts(path, wanted)] for paths in (new, gone))
        added, removed = added + len(new), removed + len(gone)
        example = example or min(new or gone, default="")
    return added, removed, example


def _counts(path: str, extensions: tuple[str, ...]) -> bool:
    return path.lower().endswith(extensions) and not os.path.basename(path).startswith(".")


def _files_at(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif not os.path.basename(path).startswith("."):
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
