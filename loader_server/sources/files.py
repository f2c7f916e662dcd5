"""The base of sources that hold one file for each image."""

import contextlib
import errno
import os
from collections.abc import Sequence

import numpy as np

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.runtime.inputs.records import is_being_written
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import EncodedSource
from loader_server.sources.names import Names
from loader_server.sources.storage.remote_files import IN_FLIGHT, RemoteFiles
from loader_server.sources.storage.storage import Entry, Storage, each, import_driver
from loader_server.sources.storage.urls import is_url

_SPOT_CHECKS = 32


class FileSource(EncodedSource):
    """A name starts at `root`, unless it is an absolute path or a URL."""

    def __init__(self, root: str, names: Names, storage: Storage | None = None) -> None:
        self.size = len(names)
        self._prefix = os.path.join(root, "")
        self._names = names
        self._storage = storage or Storage()
        self._sizes: list[int] | None = None
        self._remote: RemoteFiles | None = None
        if is_url(root):
            self.expect_urls(root)

    def expect_urls(self, example: str) -> None:
        import_driver(example)
        self._remote = self._remote or RemoteFiles(self.size, self.name, self._storage)
        self.min_chunk = IN_FLIGHT

    def name(self, index: int) -> str:
        name = self._names[index]
        return name if name.startswith("/") or is_url(name) else self._prefix + name

    def read_ahead(self, indices: Sequence[int]) -> None:
        if self._remote:
            self._remote.read_ahead(self._urls(indices))

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        if self._remote:
            self._remote.refresh(self._urls(indices), pass_count)

    def _urls(self, indices: Sequence[int]) -> list[int]:
        return [int(index) for index in indices if is_url(self.name(index))]

    def read_bytes(self, index: int) -> bytes:
        if is_url(path := self.name(index)):
            return self._remote_files(path).read(index)
        return self._storage.read(path)

    def read_start(self, index: int, count: int) -> bytes:
        if is_url(path := self.name(index)):
            with contextlib.suppress(ServerError):  # A web server need not answer range requests.
                return self._storage.fetch(path, range(count))[0]
        elif not self._storage.holds(path):
            with open(path, "rb", buffering=0) as file:
                return file.read(count)
        return self.read_bytes(index)

    def file_version(self, index: int) -> bytes:
        path = self.name(index)
        if is_url(path):
            return path.encode(errors="surrogatepass") + self._remote_files(path).file_version(index)
        return self._storage.local_version(path)

    def is_being_written(self, index: int) -> bool:
        return is_being_written(self.name(index))

    def _remote_files(self, url: str) -> RemoteFiles:
        if self._remote is None:  # A URL among local names, of which the source said nothing.
            self.expect_urls(url)
        assert self._remote
        return self._remote

    def make_versions_last(self) -> None:
        if self._remote:
            self._remote.lasting = True

    def content(self) -> str:
        return digest(self.spot_check())

    def spot_check(self) -> list[int]:
        """The sizes of some files, spread over the source, as far as they exist."""
        if self._sizes is None:
            paths = [self.name(i) for i in np.unique(np.linspace(0, self.size - 1, _SPOT_CHECKS, dtype=int))]
            remote = self._remote is not None
            self._sizes = run_in_subprocess(lambda: self._sizes_of(paths, remote), remote)
        return self._sizes

    def _sizes_of(self, paths: list[str], remote: bool) -> list[int]:
        found = list(each(self._entry, paths, remote))
        sizes = [entry.size for entry in found if isinstance(entry, Entry)]
        for path, error in zip(paths, found, strict=True):
            if not sizes and is_url(path) and isinstance(error, OSError) and error.errno != errno.ENOENT:
                raise ServerError(
                    f"cannot read {path}, or any other file that was tried: {error.strerror}. "
                    "Check the storage and the credentials."
                )
        return sizes

    def _entry(self, path: str) -> Entry | OSError:
        try:
            return self._storage.entry(path)
        except OSError as error:
            return error
