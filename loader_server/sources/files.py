"""The base of sources that hold one file for each image."""

import contextlib
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.sources.aside import aside
from loader_server.sources.base import ImageSource
from loader_server.sources.fetching import IN_FLIGHT, Fetcher
from loader_server.sources.names import Names
from loader_server.sources.progress import Progress
from loader_server.sources.storage import Entry, Storage, each, import_driver, is_url

_SPOT_CHECKS = 32


class FileSource(ImageSource):
    """A name starts at `root`, unless it is an absolute path or a URL."""

    def __init__(self, root: str, names: Names, storage: Storage | None = None) -> None:
        self.size = len(names)
        self._prefix = os.path.join(root, "")
        self._names = names
        self._storage = storage or Storage()
        self._fetcher = Fetcher(lambda index: self._storage.read(self.name(index)))
        self._versions: NDArray[np.uint64] | None = None
        self._sizes: list[int] | None = None
        self._remote = False
        if is_url(root):
            self.expect_urls(root)

    def expect_urls(self, example: str) -> None:
        import_driver(example)
        self._remote, self.min_chunk = True, IN_FLIGHT

    def name(self, index: int) -> str:
        name = self._names[index]
        return name if name.startswith("/") or is_url(name) else self._prefix + name

    def read_ahead(self, indices: Sequence[int]) -> None:
        if self._remote:
            self._fetcher.expect([index for index in indices if is_url(self.name(index))])

    def read(self, index: int) -> bytes:
        if is_url(path := self.name(index)):
            return self._fetcher.get(index)
        with open(path, "rb", buffering=0) as file:
            return file.read()

    def stamp(self, index: int) -> bytes:
        if is_url(path := self.name(index)):  # A request for each sample would cost as much as its read.
            return b"" if self._versions is None else self._versions[index].tobytes()
        stat = os.stat(path)
        return struct.pack("qqq", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def make_stamps_last(self) -> None:
        if self._remote:
            self._versions = aside(self._remote_versions)

    def content(self) -> str:
        return digest(self.spot_check())

    def spot_check(self) -> list[int]:
        """The sizes of some files, spread over the source, as far as they exist."""
        if self._sizes is None:
            paths = [self.name(i) for i in np.unique(np.linspace(0, self.size - 1, _SPOT_CHECKS, dtype=int))]
            entries = aside(lambda: list(each(self._entry, paths, self._remote)), self._remote)
            self._sizes = [entry.size for entry in entries if entry]
        return self._sizes

    def _entry(self, path: str) -> Entry | None:
        with contextlib.suppress(OSError):
            return self._storage.entry(path)
        return None

    def _remote_versions(self) -> NDArray[np.uint64]:
        versions = np.frombuffer(os.urandom(8 * self.size), np.uint64).copy()  # For files that tell nothing.
        by_folder: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for index in range(self.size):
            if is_url(path := self.name(index)):
                by_folder[path.rpartition("/")[0]].append(index)

        def note(folder: str) -> int:
            listed = {}
            with contextlib.suppress(OSError):  # A web server may have no listings.
                listed = {} if folder.startswith("http") else self._storage.entries(folder)
            paths = [self.name(index) for index in by_folder[folder]]
            found = (listed.get(path.rpartition("/")[2]) for path in paths)
            entries = found if listed else each(self._entry, paths, True)
            for index, entry in zip(by_folder[folder], entries, strict=True):
                if entry:
                    versions[index] = xxhash.xxh3_64_intdigest(f"{entry.size}:{entry.version}".encode())
            return len(paths)

        progress = Progress(f"the versions of the files in {self._prefix}", "files", self.size)
        for count in each(note, by_folder, True):
            progress.add(count)
        return versions
