"""From paths with wildcards and brace ranges to the files that they name."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import recorded_listing
from loader_server.sources.storage.selection import is_junk
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.urls import is_url, is_web

MAX_FILES = 1_000_000

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")


def expand(patterns: Sequence[str], suffixes: tuple[str, ...], storage: Storage) -> list[str]:
    """In the order given, and sorted within a wildcard. A folder stands for its files with these suffixes."""
    files: list[str] = []
    for pattern in patterns:
        folder, rest = _literal_start(pattern)
        if re.search("[{}]", _BRACES.sub("", rest)):
            raise ServerError(f"{pattern} has braces that are neither like {{000..127}} nor like {{a,b}}.")
        choices = list(itertools.islice(_unbraced(rest), MAX_FILES + 1 - len(files)))
        if len(files) + len(choices) > MAX_FILES:
            raise ServerError(f"{pattern} names more than the {MAX_FILES:,} files that a source may have.")
        for choice in choices:
            try:
                found = _matches(folder, choice, suffixes, storage)
            except OSError as error:
                raise ServerError(f"cannot list {folder}{choice}: {error.strerror}.") from None
            if not found:
                raise ServerError(f"no {suffixes[0]} file matches {folder}{choice}.")
            files += found
    return files


def _unbraced(pattern: str) -> Iterator[str]:
    """As a shell expands braces, but lazily, so that a typing mistake cannot fill the memory."""
    if not (found := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = found.groups()
    width = len(first) if first and first.startswith("0") else 0
    numbers = range(int(first), int(last) + 1) if first else ()
    if first and not numbers:
        raise ServerError(f"the range {found[0]} runs backwards.")
    for choice in listed.split(",") if listed else (f"{number:0{width}}" for number in numbers):
        for rest in _unbraced(pattern[found.end() :]):
            yield pattern[: found.start()] + choice + rest


def _literal_start(pattern: str) -> tuple[str, str]:
    """What exists under its very name is no pattern, whatever brackets it holds."""
    if is_url(pattern):
        return "", pattern
    start = pattern
    while not os.path.exists(start):
        start = os.path.dirname(start)
    return (pattern, "") if start == pattern else (os.path.join(start, ""), pattern[len(start) :].lstrip("/"))


def _matches(folder: str, rest: str, suffixes: tuple[str, ...], storage: Storage) -> list[str]:
    path = folder + rest
    if glob.has_magic(rest.partition("?")[0] if is_web(rest) else rest):
        if is_url(path):
            found = recorded_listing(path, lambda: storage.glob(path))
        else:
            found = glob.glob(glob.escape(folder) + rest, recursive=True)
        return sorted(
            each for each in found if not is_junk(os.path.basename(each)) and not os.path.isdir(each)
        )
    if is_url(path):
        if path.lower().endswith(suffixes) or not storage.entry(path).is_folder:
            return [path]
        names = recorded_listing(path, lambda: list(storage.entries(path)))
    elif os.path.isdir(path):
        names = os.listdir(path)
    else:
        return [path]
    return [os.path.join(path, n) for n in sorted(names) if n.lower().endswith(suffixes) and not is_junk(n)]
