"""Recorded listings of folders: how one is made and read back, and how a folder has changed since."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from loader_server.runtime.inputs.records import Listing, file_version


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
