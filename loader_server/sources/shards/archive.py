"""A zip or a tar as a storage: a path that leads into it is listed and read as if it had been unpacked."""

import errno
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.shards.index import FlatCopy, ShardIndex, temporary_copy
from loader_server.sources.shards.members import NOWHERE, TAR_ENDINGS, index_tar, index_zip, unzipped
from loader_server.sources.shards.source import Shard, open_shard, read_place
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.storage import Entry, Storage, import_driver
from loader_server.sources.storage.urls import is_url

_ENDING = re.compile(f"({'|'.join(map(re.escape, ('.zip', *TAR_ENDINGS)))})(?=/|$)", re.IGNORECASE)


def find_archive(path: str, storage: Storage) -> str | None:
    """The archive that this path names or leads into. A folder may have such a name too."""

    def is_file(start: str) -> bool:
        try:
            return not storage.entry(start).is_folder
        except OSError:
            return False

    starts = [path[: ending.end()] for ending in _ENDING.finditer(path)]
    if starts and is_url(path):
        import_driver(path)
    return run_in_subprocess(lambda: next(filter(is_file, starts), None), bool(starts) and is_url(path))


def _hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class _Members:
    """By name, in a few buffers that the workers share."""

    def __init__(self, index: ShardIndex) -> None:
        rows = {name: row for row, name in enumerate(index.names)}  # The last one stays, as on unpacking.
        self.left_out: Counter[str] = Counter()
        self.left_out["earlier copies of images that the archive holds twice"] = sum(
            rows[name] != row and is_image(name) for row, name in enumerate(index.names)
        )
        inside: dict[str, set[str]] = {"": set()}
        files = {}
        for name, row in rows.items():
            if name.endswith("/"):
                inside.setdefault(name.rstrip("/"), set())
            elif index.offsets[row] == NOWHERE[0]:
                self.left_out["members that are over 1 GiB, or links to no file in the archive"] += 1
                continue
            else:
                files[_hash(name)] = (index.offsets[row], index.lengths[row], *(index.labels[row] or (-1, 0)))
            while name.strip("/"):
                folder = name[: name.rstrip("/").rfind("/") + 1]
                inside.setdefault(folder[:-1], set()).add(name[len(folder) :])
                name = folder
        self.folders = {folder: "\0".join(names) for folder, names in inside.items()}
        self._hashes = np.array(sorted(files), np.uint64)
        self._places = np.array([files[key] for key in sorted(files)], np.int64)

    def place(self, name: str) -> list[int] | None:
        """Its offset and length and, if it is a zip's record, the file's size and CRC."""
        row = int(self._hashes.searchsorted(np.uint64(key := _hash(name))))
        return (
            self._places[row].tolist() if row < len(self._hashes) and self._hashes.item(row) == key else None
        )


class Archive(Storage):
    """Each read has its own offset, so that forked workers do not disturb each other."""

    def __init__(self, path: str, options: Mapping[str, Any], cache_dir: Path | None) -> None:
        super().__init__(options)
        self.path, self._outside = path, Storage(options)
        self._copy = None if cache_dir else temporary_copy()
        self._shard, self._members = run_in_subprocess(lambda: self._index(cache_dir or self._copy))
        self.left_out = self._members.left_out

    def _index(self, keep: Path | FlatCopy | None) -> tuple[Shard, _Members]:
        scan = index_zip if self.path.lower().endswith(".zip") else index_tar
        shard, index = open_shard(self.path, self._outside, keep, scan, "every member")
        return shard, _Members(index)

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")

    def members(self, folder: str) -> list[str]:
        inner = folder[len(self.path) :].strip("/")
        if (names := self._members.folders.get(inner)) is None:
            top = ", ".join(sorted(self.members(self.path)))
            raise ServerError(f"{self.path} has no folder {inner!r}. At its top it holds: {top:.300}.")
        return names.split("\0") if names else []

    def _place(self, path: str) -> list[int]:
        if (place := self._members.place(path[len(self.path) + 1 :])) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return place

    def read(self, path: str) -> bytes:
        offset, length, size, crc = self._place(path)
        try:
            data = read_place(self._shard, offset, length, self._outside, self._copy)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        return data if size < 0 else unzipped(data, size, crc)

    def local_version(self, path: str) -> bytes:
        return f"{path}:{self._shard.file_version}".encode(errors="surrogatepass")

    def fetch(self, url: str, span: range | None = None) -> tuple[bytes, Entry | None]:
        return self.read(url), self.entry(url)

    def entry(self, path: str) -> Entry:
        if not self.holds(path):
            return self._outside.entry(path)
        return Entry(False, self._place(path)[1], self._shard.file_version)

    def entries(self, url: str, timeout: float | None = None) -> dict[str, Entry]:
        if not self.holds(url):
            return self._outside.entries(url, timeout)
        return {
            name: self.entry(f"{url.rstrip('/')}/{name}") for name in self.members(url) if name[-1] != "/"
        }
