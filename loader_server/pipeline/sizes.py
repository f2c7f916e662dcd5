"""Each sample's height and width, from its image's header. They are remembered under the file's version."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loader_server.cache.records import verified, with_checksum
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import HEADER_BYTES, has_whole_header, upright_size
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.results import Failure
from loader_server.pipeline.retries import Retries
from loader_server.runtime.logs import log
from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sources.base import EncodedSource
from loader_server.sources.storage.remote_files import IN_FLIGHT
from loader_server.sources.storage.storage import each
from loader_server.sources.versions import FileVersions

FOLDER = "indexes-of-sizes-1"

Size = tuple[int, int]

_SIZE = struct.Struct("<II")
_RECORD = len(with_checksum(bytes(_SIZE.size)))
_UNREADABLE = (0, 0)


class Sizes:
    """Memory and the saved file hold a record for each index. One that is torn or outdated fails its checksum."""

    def __init__(
        self, images: EncodedSource, options: DatasetConfig, versions: FileVersions | None, path: Path | None
    ) -> None:
        """Without `versions`, nothing is remembered."""
        self._images, self._options, self._versions, self._path = images, options, versions, path
        self._records = shared_zeros((images.size, _RECORD), np.uint8)

    def of(self, keys: Keys, retries: Retries) -> Iterator[Size | Failure]:
        """A file that is damaged or missing has the size 0. Its error is raised when the sample is asked for."""
        indices = keys.indices.tolist()
        versions = self._versions.current(keys.indices, keys.pass_count) if self._versions else None
        stamps = [0] * len(indices) if versions is None else versions[:, 0].tolist()
        with self._saved() as saved:
            known = [self._recall(index, stamp, saved) for index, stamp in zip(indices, stamps, strict=True)]
            missing = [index for index, size in zip(indices, known, strict=True) if size is None]
            headers = each(
                lambda index: retries(self._read, index), missing, self._images.is_remote, IN_FLIGHT
            )
            for index, stamp, size in zip(indices, stamps, known, strict=True):
                yield size or self._measure(index, stamp, next(headers), retries, saved)

    def _read(self, index: int) -> bytes:
        start = self._images.read_start(index, HEADER_BYTES)
        return (
            start if len(start) != HEADER_BYTES or has_whole_header(start) else self._images.read_bytes(index)
        )

    def _measure(
        self, index: int, stamp: int, data: bytes | Failure, retries: Retries, saved: int | None
    ) -> Size | Failure:
        options = self._options.exif == "apply", self._options.max_pixels
        size = data if isinstance(data, Failure) else retries(lambda _: upright_size(data, *options), index)
        if isinstance(size, Failure):
            return _UNREADABLE if size.replaceable else size
        self._records[index].data[:] = record = with_checksum(_SIZE.pack(*size), stamp)
        if saved is not None:
            with contextlib.suppress(OSError):  # A full disk costs only another look at the header.
                os.pwrite(saved, record, index * _RECORD)
        return size

    def _recall(self, index: int, stamp: int, saved: int | None) -> Size | None:
        data = verified(self._records[index].tobytes(), stamp)
        if not data and saved is not None:
            data = verified(os.pread(saved, _RECORD, index * _RECORD), stamp)
        return _SIZE.unpack(data) if data and stamp else None

    @contextlib.contextmanager
    def _saved(self) -> Iterator[int | None]:
        with contextlib.ExitStack() as stack:
            descriptor = None
            try:
                if self._path:
                    self._path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
                    self._path.parent.mkdir(exist_ok=True)
                    descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                    stack.callback(os.close, descriptor)
            except OSError as error:
                log.warning(
                    "Cannot save image sizes in %s: %s. Going on without.", self._path, error.strerror
                )
                self._path = None
            yield descriptor
