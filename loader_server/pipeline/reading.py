"""Opens a sample's image: from the tile store where it can, and from the source otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loader_protocol.report import CacheReport
from loader_server.cache import tiles
from loader_server.cache.store import Store
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import check_size, open_reader
from loader_server.decode.jpeg import Jpeg
from loader_server.errors import BadSample
from loader_server.sample.reader import ImageReader
from loader_server.sources.base import ImageSource


@dataclass
class Reader:
    source: ImageSource
    options: DatasetConfig
    store: Store | None
    counts: CacheReport

    def may_be_stored(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        if self.store is None:
            return np.zeros(len(indices), bool)
        return np.array([self.store.may_hold(index) for index in indices.tolist()])

    def read_ahead(self, indices: Sequence[int]) -> None:
        store = self.store
        self.source.read_ahead(
            [index for index in indices if not store.may_hold(index)] if store else indices
        )

    def open(self, index: int) -> ImageReader:
        if self.store is None:
            return self.from_source(index)
        file_version = self.source.file_version(index)
        if record := self.store.get(index, file_version):
            image_reader: ImageReader = tiles.Tiled(record, self.options.exif == "apply")
            check_size(image_reader.height, image_reader.width, self.options.max_pixels)
            self.counts.tile_hits += 1
            return image_reader
        image_reader = self.from_source(index)
        if record is None and self.store.writable:
            try:
                self.store.put(index, file_version, tile_record(image_reader))
            except OSError as error:
                self.store.give_up_writing(error)
        return image_reader

    def from_source(self, index: int) -> ImageReader:
        return open_reader(self.source.read(index), self.options.exif == "apply", self.options.max_pixels)


def tile_record(image_reader: ImageReader) -> bytes:
    """Empty for a file that the store cannot take."""
    try:
        return (tiles.build(image_reader) if isinstance(image_reader, Jpeg) else None) or b""
    except BadSample:  # Whether the file is served is for the ordinary decoder to say.
        return b""
