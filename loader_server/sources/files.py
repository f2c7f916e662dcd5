"""The base of sources that hold one file for each image."""

import contextlib
import os
import struct

import numpy as np

from loader_protocol.hashing import digest
from loader_server.sources.base import ImageSource
from loader_server.sources.names import Names

_SPOT_CHECKS = 32


class FileSource(ImageSource):
    def __init__(self, root: str, names: Names) -> None:
        self.size = len(names)
        self._prefix = os.path.join(root, "")
        self._names = names

    def name(self, index: int) -> str:
        return self._prefix + self._names[index]

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb", buffering=0) as file:
            return file.read()

    def stamp(self, index: int) -> bytes:
        stat = os.stat(self.name(index))
        return struct.pack("qqq", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def content(self) -> str:
        sizes = []
        for index in np.linspace(0, self.size - 1, _SPOT_CHECKS, dtype=int).tolist():
            with contextlib.suppress(OSError):
                sizes.append(os.path.getsize(self.name(index)))
        return digest(sizes)
