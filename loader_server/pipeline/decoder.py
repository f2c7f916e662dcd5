"""Opens a sample's image: from the tile store where it can, and from its encoded bytes otherwise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loader_protocol.report import CacheReport
from loader_server.cache import tiles
from loader_server.cache.store import Store
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import check_size, open_reader
from loader_server.decode.jpeg import Jpeg
from loader_server.decode.self_check import check_window_decoder
from loader_server.errors import BadSample
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import ImageReader
from loader_server.sources.base import Source


@dataclass
class Decoder:
    source: Source
    options: DatasetConfig
    store: Store | None
    counts: CacheReport

    def __call__(self, index: int, read: Callable[[int], bytes]) -> LazyImage:
        self.counts.misses += 1
        # Only the window decoder can read the tile store.
        reader = (
            self._stored(self.store, index, read)
            if self.store and check_window_decoder()
            else self.open(read(index))
        )
        return LazyImage.of(reader, "uint8", self.options.max_pixels)

    def open(self, data: bytes) -> ImageReader:
        return open_reader(data, self.options.exif == "apply", self.options.max_pixels)

    def may_be_stored(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        if self.store is None:
            return np.zeros(len(indices), bool)
        return np.array([self.store.may_hold(index) for index in indices.tolist()])

    def _stored(self, store: Store, index: int, read: Callable[[int], bytes]) -> ImageReader:
        version = self.source.file_version(index)
        if record := store.get(index, version):
            reader: ImageReader = tiles.Tiled(record, self.options.exif == "apply")
            check_size(reader.height, reader.width, self.options.max_pixels)
            self.counts.tile_hits += 1
            return reader
        reader = self.open(read(index))
        if record is None and store.writable:
            try:
                store.put(index, version, tile_record(reader))
            except OSError as error:
                store.give_up_writing(error)
        return reader


def tile_record(reader: ImageReader) -> bytes:
    """Empty for a file that the store cannot take."""
    try:
        return (tiles.build(reader) if isinstance(reader, Jpeg) else None) or b""
    except BadSample:  # Whether the file is served is for the ordinary decoder to say.
        return b""
