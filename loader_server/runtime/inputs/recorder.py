"""Records the files and folders that building a dataset reads, and replays them when it is built again.

The server keeps the first build's records. If the fork server is lost, its successor reads the same listings
and the same small files from them, whatever has happened on the disk since.
"""

import builtins
import contextlib
import importlib.util
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import loader_protocol
from loader_protocol.generators import is_installed
from loader_server.errors import ServerError
from loader_server.runtime.inputs import opens
from loader_server.runtime.inputs.records import (
    MISSING,
    FileRecord,
    Inputs,
    Listing,
    RecordedEntry,
    Scan,
    file_version,
)
from loader_server.runtime.shared_memory import anonymous_file

MAX_FILES = 10_000
"""Further files are not recorded, unless they are code."""
MAX_KEPT_FILE, MAX_KEPT = 32 << 20, 64 << 20
"""The content of files is kept up to these sizes."""

_SYSTEM = (
    "/proc/", "/sys/", "/etc/", "/run/secrets/", "/var/run/", "/usr/lib/", "/usr/share/",
    f"{Path(__file__).parents[1]}/", f"{loader_protocol.__path__[0]}/",
)  # fmt: skip
_TABLES = (".parquet", ".arrow", ".feather", ".csv", ".tsv", ".json", ".jsonl")
_scandir, _listdir, _expanduser, _open = os.scandir, os.listdir, os.path.expanduser, io.open
_get_code = SourceFileLoader.get_code


def is_data(path: str) -> bool:
    return not is_installed(path) and not path.startswith(_SYSTEM)


@dataclass
class Recorder:
    inputs: Inputs
    skip: Callable[[str], bool]
    """Says which files are no inputs."""
    earlier: Inputs
    """What to replay."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in _STAND_INS:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, stand_in)
            _recorders.append(self)
            stack.callback(_recorders.pop)
            stack.enter_context(opens.listening(self._hear))
            yield

    def _hear(self, path: str, use: opens.Use) -> None:
        inputs = self.inputs
        if path.endswith(".pyc") and use != "write":
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if not is_data(path) or self.skip(path) or path in inputs.written:
            return
        if use == "write":
            inputs.written.add(path)
            inputs.files.pop(path, None)
        elif path in self.earlier.files:
            if self.earlier.files[path].has_changed():  # This reader went past the stand-ins below.
                raise ServerError(f"{path} has changed.")
        elif path not in inputs.files and os.path.isfile(path):
            is_code = path.endswith(".py")
            if is_code or len(inputs.files) < MAX_FILES:
                room = MAX_KEPT_FILE if is_code else min(MAX_KEPT_FILE, MAX_KEPT - inputs.kept_bytes)
                record = FileRecord.of(path, room)
                inputs.kept_bytes += len(record.content or b"")
                inputs.files[path] = record if use == "read" else record._replace(content=None)


_recorders: list[Recorder] = []


def current_inputs() -> Inputs:
    """What is being recorded. A child process that builds an index hands this back to its parent."""
    return _recorders[-1].inputs if _recorders else Inputs()


def watch(path: str) -> None:
    """Record a file that is about to be read in a way that Python does not see, or is too large to keep."""
    if _recorders and path not in (files := _recorders[-1].inputs.files):
        files[path] = FileRecord(path, file_version(path))


@contextlib.contextmanager
def watching(paths: Iterable[str | os.PathLike[str]]) -> Iterator[None]:
    """Those of these that are files count as read in the block, even if Python does not see them opened."""
    before = [
        FileRecord(path, file_version(path)) for path in map(os.path.abspath, paths) if os.path.isfile(path)
    ]
    yield
    current_inputs().update(Inputs({record.path: record for record in before}))


@contextlib.contextmanager
def looking_around() -> Iterator[None]:
    """Changes to the folders that are listed in this block are no news for a trainer."""
    listings = current_inputs().listings
    before = {key for key, listing in listings.items() if listing.counted}
    yield
    listings.update({key: listings[key]._replace(counted=False) for key in listings.keys() - before})


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """The files that are read in this block are no inputs."""
    return opens.listening(lambda path, use: None)


def recorded_listing(url: str, list_folder: Callable[[], list[str]]) -> list[str]:
    """The names that `list_folder` gives, or gave in the build that is being repeated."""
    key = ("remote", url)
    if _recorders and (earlier := _recorders[-1].earlier.listings.get(key)):
        return earlier.names
    names = list_folder()
    # Listing a bucket again for each new trainer could take minutes, so changes are not counted.
    current_inputs().listings[key] = Listing.of(url, MISSING, names)._replace(counted=False)
    return names


# The stand-ins outlive a recording wherever a module has imported one by name, and then only pass calls on.


def _listing(function: str, folder: Any) -> tuple[Listing | None, Callable[[list[str]], None]]:
    """The earlier listing of a folder if there is one, and what to call with a new one."""
    if not _recorders or isinstance(folder, int | bytes):
        return None, lambda names: None
    recorder, path = _recorders[-1], os.path.abspath(folder or ".")
    key, version = (function, path), file_version(path)

    def record(names: list[str]) -> None:
        if is_data(f"{path}/"):
            recorder.inputs.listings[key] = Listing.of(path, version, names)

    return recorder.earlier.listings.get(key), record


def _recorded_scandir(path: Any = ".") -> Any:
    earlier, record = _listing("scandir", path)
    if earlier:
        return Scan((RecordedEntry(os.fspath(path or "."), name) for name in earlier.names), record)
    return Scan(_scandir(path), record) if _recorders else _scandir(path)


def _recorded_listdir(path: Any = ".") -> Any:
    earlier, record = _listing("listdir", path)
    record(names := earlier.names if earlier else _listdir(path))
    return names


def _recorded_expanduser(path: Any) -> Any:
    """pyarrow and Polars open files out of Python's sight, but have their names expanded first."""
    expanded = _expanduser(path)
    if _recorders and isinstance(expanded, str) and expanded.endswith(_TABLES):
        opens.report(expanded, "read by a library")
    return expanded


def _earlier_content(path: Any) -> bytes | None:
    """What a file held, if it has changed since."""
    if not _recorders or not isinstance(path, str | os.PathLike):
        return None
    record = _recorders[-1].earlier.files.get(os.path.abspath(path))
    return record.content if record and file_version(record.path) != record.version else None


def _replayed_open(file: Any, *arguments: Any, **options: Any) -> Any:
    mode = arguments[0] if arguments else options.get("mode", "r")
    if set(mode) <= set("rbt") and (content := _earlier_content(file)) is not None:
        with _open(file := anonymous_file("replay"), "wb", closefd=False) as copy:
            copy.write(content)
            copy.seek(0)
    return _open(file, *arguments, **options)


def _replayed_get_code(loader: SourceFileLoader, name: str) -> Any:
    content = _earlier_content(loader.path)
    return _get_code(loader, name) if content is None else loader.source_to_code(content, loader.path)


_STAND_INS: list[tuple[object, str, object]] = [
    (os, "scandir", _recorded_scandir),
    (os, "listdir", _recorded_listdir),
    (os.path, "expanduser", _recorded_expanduser),
    (builtins, "open", _replayed_open),
    (io, "open", _replayed_open),
    (SourceFileLoader, "get_code", _replayed_get_code),
]
