"""Every file in a folder, and what has become of each. A file goes by its path below the folder."""

import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, TypeVar

from loader_server.pipeline.survey import spread
from loader_server.runtime.logs import Progress
from loader_server.sources.labels.splits import role
from loader_server.sources.storage.listing import is_image, leads_back, listing_errors
from loader_server.sources.storage.selection import is_junk

T = TypeVar("T")

_MOST_TEXT = 1 << 20


@dataclass
class Dataset:
    source: dict[str, Any]
    """A `source:` section, with `Path` objects for its paths."""
    images: Sequence[str] = ()
    """One for each sample, unless they are in shards."""
    rows: list[list[Any]] = field(default_factory=list)
    """A manifest to be written, header first, for labels that no source can read as they are."""
    shard: Path | None = None
    """The first. Only that is tried, since all would take long."""


class Inventory:
    def __init__(self, top: Path, files: Iterable[str]) -> None:
        self.top, self.files = top, sorted(files)
        self.unplaced = dict.fromkeys(self.files, "")
        """With the reason, where one is known."""
        self.unused: defaultdict[str, list[str]] = defaultdict(list)
        """By what they are."""
        self.remarks: list[str] = []
        self.datasets: dict[str, Dataset] = {}

    def images(self) -> list[str]:
        """Those that have no place yet."""
        return [file for file in self.unplaced if is_image(file)]

    def ending_in(self, *endings: str) -> list[str]:
        return [file for file, why in self.unplaced.items() if not why and file.lower().endswith(endings)]

    @functools.cached_property
    def by_stem(self) -> dict[str, list[str]]:
        """All images, placed or not."""
        return grouped(filter(is_image, self.files), stem)

    def add(self, name: str, dataset: Dataset, used: Iterable[str] = ()) -> None:
        names = (name, *(f"{name}_{number}" for number in range(2, len(self.datasets) + 2)))
        self.datasets[next(each for each in names if each not in self.datasets)] = dataset
        self.use([*dataset.images, *used])

    def use(self, files: Iterable[str]) -> None:
        for file in files:
            self.unplaced.pop(file, None)

    def pass_over(self, what: str, files: Iterable[str]) -> None:
        if files := [file for file in files if file in self.unplaced]:
            self.unused[what] += files
            self.use(files)

    def refuse(self, why: str, files: Iterable[str]) -> None:
        self.unplaced.update(dict.fromkeys(files, why))

    def text(self, file: str, most: int = _MOST_TEXT) -> str:
        """Its start, or nothing if it cannot be read."""
        try:
            with (self.top / file).open(encoding="utf-8-sig", errors="replace") as opened:
                return opened.read(most)
        except OSError:
            return ""


def walk(top: Path) -> Iterator[str]:
    """A hidden folder counts as one file."""
    progress = Progress(str(top), "files")
    pending = [("", [str(top)])]
    while pending:
        folder, above = pending.pop()
        with listing_errors(above[-1]), os.scandir(above[-1]) as entries:
            for entry in entries:
                if is_junk(entry.name) or entry.is_file():
                    progress.add()
                    yield folder + entry.name
                elif entry.is_dir() and not leads_back(entry.path, above):
                    pending.append((f"{folder}{entry.name}/", [*above, entry.path]))


def parent(file: str) -> str:
    return file.rpartition("/")[0]


def base_name(file: str) -> str:
    return file.rpartition("/")[2]


def stem(file: str) -> str:
    name = base_name(file)
    return name.rpartition(".")[0] or name


def extension(file: str) -> str:
    return base_name(file)[len(stem(file)) :]


def below(file: str, folder: str) -> str:
    return file[len(folder) + bool(folder) :]


def is_below(file: str, folder: str) -> bool:
    return not folder or file.startswith(f"{folder}/")


def common_folder(files: Iterable[str]) -> str:
    return posixpath.commonpath(list(set(map(parent, files))))


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def few(items: Sequence[T], count: int) -> list[T]:
    return [items[index] for index in spread(len(items), count)]


@functools.lru_cache(maxsize=4096)
def split_of(path: str) -> str:
    """The dataset that the last name such as `val2017` in a path stands for, or nothing."""
    part = next(filter(role, reversed(path.split("/"))), "")
    if role(part) == "evaluation":
        return "test" if "test" in part.lower() else "val"
    return "train" if part else ""


@functools.lru_cache(maxsize=4096)
def nearness(path: str, folder: str) -> tuple[int, float]:
    """Chooses between folders whose images have the same names, as those of two splits may."""
    ours, theirs = split_of(path), split_of(folder)
    return 1 if ours == theirs else -bool(ours and theirs), SequenceMatcher(None, path, folder).ratio()


def by_value(name: str) -> tuple[int, str]:
    return int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else 0, name


def ordered(names: Iterable[str]) -> list[str]:
    """By value if all are numbers."""
    names = sorted(names)
    return sorted(names, key=by_value) if all(name.lstrip("-").isdigit() for name in names) else names
