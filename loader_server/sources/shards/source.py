"""The base of sources that hold many images in each file."""

import bisect
import contextlib
import errno
import os
from abc import abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

import numpy as np
import xxhash

from loader_protocol.hashing import digest
from loader_server.cache.records import verified
from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import watch
from loader_server.runtime.logs import Progress, log
from loader_server.runtime.shared_memory import shared_zeros
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import Context, EncodedSource, Source
from loader_server.sources.fields.columns import Columns
from loader_server.sources.fields.source import FieldsSource
from loader_server.sources.fields.spec import FieldsSpec
from loader_server.sources.labels.column import Labels
from loader_server.sources.names import Names
from loader_server.sources.shards.index import FlatCopy, SavedIndex, ShardIndex, temporary_copy
from loader_server.sources.storage.patterns import expand
from loader_server.sources.storage.remote_files import IN_FLIGHT, Checks, Fetcher
from loader_server.sources.storage.storage import Entry, Storage, each, import_driver
from loader_server.sources.storage.urls import is_url, redact

_SAME, _CHANGED, _UNKNOWN = range(3)
"""What the last look-up of a remote shard found."""


class Shard(NamedTuple):
    path: str
    file_version: str
    entry: Entry
    local_version: tuple[int, int] | None
    copied: bool
    saved: SavedIndex | None
    first: int = 0
    """The index of its first sample."""


@dataclass
class Catalogue:
    """The indexes of all shards, end to end and compact."""

    shards: list[Shard] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    names: Names = field(default_factory=Names)
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("I"))

    def shard(self, index: int) -> Shard:
        return self.shards[bisect.bisect_right(self.ends, index)]


@dataclass
class _Index:
    images: Catalogue = field(default_factory=Catalogue)
    labels: Labels = field(default_factory=Labels)
    files: dict[str, Catalogue] = field(default_factory=dict)
    """For each further field that is read with the image. They share its shards and names."""
    columns: Columns = field(default_factory=Columns)
    left_out: Counter[str] = field(default_factory=Counter)


class ShardedSpec(FieldsSpec):
    paths_key: ClassVar[str]
    """The key that lists the shards."""
    suffixes: ClassVar[tuple[str, ...]]
    threaded: ClassVar[bool] = False
    """Whether `scan` starts threads even for local files."""

    @property
    def patterns(self) -> list[str]:
        return list(getattr(self, self.paths_key))

    @abstractmethod
    def scan(self, file: BinaryIO, copy: FlatCopy) -> ShardIndex:
        """Raises `ValueError` with the rest of a sentence that starts with the shard's path."""

    @property
    def place(self) -> str:
        return self.patterns[0]

    @property
    def _scan_options(self) -> dict[str, object]:
        fields = [(name, each.origin, each.kind) for name, each in self.fields.items()]
        optional = [name for name, each in self.fields.items() if "default" in each.model_fields_set]
        options = self.model_dump(exclude={self.paths_key, "classes", "storage_options", "fields"})
        return options | ({"fields": fields, "optional": optional} if fields else {})

    def open(self, context: Context) -> Source:
        if templated := next((name for name, each in self.fields.items() if each.template), None):
            raise ServerError(f"the field {templated!r} has a `template`, but a shard holds its own files.")
        urls = [pattern for pattern in self.patterns if is_url(pattern)]
        for url in urls:
            import_driver(url)
        copy = None if context.cache_dir else temporary_copy()
        index = run_in_subprocess(lambda: self._index(context.cache_dir or copy), self.threaded or bool(urls))
        if blind := next((shard.path for shard in index.images.shards if not shard.entry.version), None):
            log.warning(
                "The storage tells no version of %s, so a change that keeps its size will not be seen. "
                "Restart the server after one.",
                redact(blind),
            )
        source, names_digest = ShardSource(index.images, copy, self.storage()), index.images.names.digest()
        source.left_out.update(index.left_out)
        if self.fields:
            files: dict[str, EncodedSource] = {self.first_image: source}
            for name, catalogue in index.files.items():
                files[name] = ShardSource(catalogue, copy, self.storage(), self.fields[name].origin[0])
            for name, file in files.items():
                file.read_options = digest(self.fields[name].origin)
            return FieldsSource(self, context, files, index.columns, source.name, names_digest)
        source.labels, source.classes = index.labels.settle(self, context, source.name)
        source.read_options = digest(self._scan_options)
        source.fingerprint = digest(names_digest, source.labelling())
        return source

    def _index(self, keep: Path | FlatCopy | None) -> _Index:
        storage, whole = self.storage(), _Index()
        catalogue, paths = whole.images, expand(self.patterns, self.suffixes, storage)
        progress, classes = Progress(redact(self.place), "files", len(paths)), None
        open_one = partial(
            open_shard, storage=storage, keep=keep, index_file=self.scan, options=self._scan_options
        )
        for shard, index in each(open_one, paths, any(map(is_url, paths))):
            classes = classes or (index.classes, index.field_classes)
            if classes != (index.classes, index.field_classes):
                raise ServerError(f"{shard.path} and {paths[0]} name different classes.")
            whole.labels.names = index.classes
            whole.left_out.update(index.left_out)
            for row, name in enumerate(index.names):
                catalogue.names.append(name)
                try:
                    if not self.fields:
                        whole.labels.add(index.labels[row])
                    for key, cells in index.cells.items():
                        whole.columns.add(key, self.fields[key], cells[row], index.field_classes.get(key))
                except ValueError as error:
                    raise ServerError(
                        f"{shard.path}#{name}" + (f": {error}" if self.fields else f" {error}.")
                    ) from None
            catalogue.offsets.extend(index.offsets)
            catalogue.lengths.extend(index.lengths)
            for key, places in index.places.items():
                other = whole.files.setdefault(
                    key, Catalogue(catalogue.shards, catalogue.ends, catalogue.names)
                )
                other.offsets.extend(offset for offset, _ in places)
                other.lengths.extend(length for _, length in places)
            catalogue.shards.append(shard._replace(first=len(catalogue.names) - len(index.names)))
            catalogue.ends.append(len(catalogue.names))
            progress.add()
        if not catalogue.names:
            raise ServerError(f"there are no images in {self.place}.")
        return whole


class ShardSource(EncodedSource):
    def __init__(
        self, catalogue: Catalogue, copy: FlatCopy | None, storage: Storage, origin: str = ""
    ) -> None:
        """`origin` is the extension or column of a field other than the image that names the sample."""
        self.size, self._origin = len(catalogue.names), origin
        self._remote = any(is_url(shard.path) and not shard.copied for shard in catalogue.shards)
        self.min_chunk = IN_FLIGHT if self._remote else 1
        self._catalogue, self._copy, self._storage = catalogue, copy, storage
        self._fetcher = Fetcher(self._read)
        self._has_urls = any(is_url(shard.path) for shard in catalogue.shards)
        self._ends = np.array(catalogue.ends)
        self._checks = Checks(len(catalogue.shards))
        self._states = shared_zeros((len(catalogue.shards),), np.int8)

    def name(self, index: int) -> str:
        name = f"{self._catalogue.shard(index).path}#{self._catalogue.names[index]}"
        return f"{name}:{self._origin}" if self._origin else name

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        def look_up(number: int) -> None:
            with contextlib.suppress(OSError):  # `file_version` and `read_bytes` try again, and raise.
                self._look_up(number)

        if self._has_urls:
            numbers = self._checks.due(np.searchsorted(self._ends, indices, "right").tolist(), pass_count)
            remote = [number for number in numbers if is_url(self._catalogue.shards[number].path)]
            list(each(lambda n: self._checks.run(n, pass_count, lambda: look_up(n)), remote, True, IN_FLIGHT))

    def _look_up(self, number: int) -> None:
        shard = self._catalogue.shards[number]
        try:
            self._states[number] = _SAME if _is_same(shard, self._storage.entry(shard.path)) else _CHANGED
        except OSError:
            self._states[number] = _UNKNOWN
            raise

    def _has_changed(self, index: int) -> bool:
        if not self._has_urls:
            return False
        number = bisect.bisect_right(self._catalogue.ends, index)
        if self._states[number] == _UNKNOWN:
            try:
                self._look_up(number)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.name(index)) from None
        return bool(self._states[number] == _CHANGED)

    def file_version(self, index: int) -> bytes:
        if self._has_changed(index):
            return os.urandom(16)  # No cache holds this, so the sample is read, and that raises.
        shard = self._catalogue.shard(index)
        # A tar file may hold one name twice.
        return os.fsencode(f"{self.name(index)}:{shard.file_version}:{index - shard.first}")

    def content(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._catalogue.lengths)

    def read_ahead(self, indices: Sequence[int]) -> None:
        if self._remote:
            self._fetcher.expect(indices)

    def read_bytes(self, index: int) -> bytes:
        if self._has_changed(index):
            raise _changed()
        return self._fetcher.get(index)

    def read_start(self, index: int, count: int) -> bytes:
        return self._read(index, count)

    def _read(self, index: int, most: int | None = None) -> bytes:
        catalogue = self._catalogue
        shard, offset, length = catalogue.shard(index), catalogue.offsets[index], catalogue.lengths[index]
        if most and not shard.copied:  # A copy has one checksum for all of an image.
            length = min(length, most)
        try:
            return read_place(shard, offset, length, self._storage, self._copy)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name(index)) from None


def open_shard(
    path: str,
    storage: Storage,
    keep: Path | FlatCopy | None,
    index_file: Callable[[BinaryIO, FlatCopy], ShardIndex],
    options: object,
) -> tuple[Shard, ShardIndex]:
    """`options` stands for what `index_file` does, in the name of a saved index."""

    def scan(copy: FlatCopy) -> ShardIndex:
        with storage.open(path) as file:
            return index_file(file, copy)

    try:
        if not is_url(path):
            watch(path)
        local_version = None if is_url(path) else _version(os.stat(path))
        entry, saved = storage.entry(path), None
        # With no version to go by, the shard counts as new in each run.
        file_version = digest(entry[:3]) if entry.version else os.urandom(8).hex()
        if isinstance(keep, Path):
            saved = SavedIndex(keep, (path, options), file_version)
            index = saved.load() or saved.build(scan)
        else:
            assert keep
            index = scan(keep)
    except OSError as error:
        raise ServerError(f"cannot read {path}: {error.strerror or error}.") from None
    except ValueError as error:
        raise ServerError(f"{path} {error}") from None
    return Shard(path, file_version, entry, local_version, index.copied, saved), index


def read_place(shard: Shard, offset: int, length: int, storage: Storage, copy: FlatCopy | None) -> bytes:
    if shard.copied:
        return _read_copy(shard.saved, offset, length, copy)
    if shard.local_version is None:
        data = _read_remote(shard, range(offset, offset + length), storage) if length else b""
    else:
        data, version = _read_range(shard.path, offset, length)
        data = data if version == shard.local_version else b""
    if len(data) != length:
        raise _changed()
    return data


def _read_remote(shard: Shard, span: range, storage: Storage) -> bytes:
    try:
        data, entry = storage.fetch(shard.path, span)
    except OSError as error:
        if error.errno == errno.ERANGE:
            raise _changed() from None
        raise
    if not _is_same(shard, entry or storage.entry(shard.path)):
        raise _changed()
    return data


def _read_copy(saved: SavedIndex | None, offset: int, length: int, copy: FlatCopy | None) -> bytes:
    try:
        if saved:
            record = _read_range(saved.copy_path, offset, length)[0]
        else:
            assert copy
            record = os.pread(copy.descriptor, length, offset)
    except FileNotFoundError:
        record = b""
    if (data := verified(record)) is None:
        if saved:
            saved.index_path.unlink(missing_ok=True)
        raise ServerError("has a copy in the cache that is damaged or gone. Restart the server to renew it.")
    return data


def _is_same(shard: Shard, entry: Entry) -> bool:
    """A web server may leave the version out of some answers."""
    return entry.size == shard.entry.size and (
        not (entry.version and shard.entry.version) or entry.version == shard.entry.version
    )


def _changed() -> ServerError:
    return ServerError("is in a shard that has changed since it was indexed. Restart the server.")


def _version(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


def _read_range(path: str | Path, offset: int, length: int) -> tuple[bytes, tuple[int, int]]:
    """Opens the file each time: a source may have more shards than a process may have descriptors."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset), _version(os.fstat(descriptor))
    finally:
        os.close(descriptor)
