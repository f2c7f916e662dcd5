"""Opens a sample's image: from the tile store where it can, and from the source otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loader_protocol.report import CacheReport
from loader_server.cache import tiles
from loader_server.cache.store import Store
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import check_size, open_photo
from loader_server.decode.jpeg import Jpeg
from loader_server.decode.photo import Photo
from loader_server.errors import BadSample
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

    def open(self, index: int) -> Photo:
        if self.store is None:
            return self.from_source(index)
        stamp = self.source.stamp(index)
        if record := self.store.get(index, stamp):
            photo: Photo = tiles.Tiled(record, self.options.exif == "apply")
            check_size(photo.height, photo.width, self.options.max_pixels)
            self.counts.tile_hits += 1
            return photo
        photo = self.from_source(index)
        if record is None and self.store.writable:
            try:
                self.store.put(index, stamp, tile_record(photo))
            except OSError as error:
                self.store.give_up_writing(error)
        return photo

    def from_source(self, index: int) -> Photo:
        return open_photo(self.source.read(index), self.options.exif == "apply", self.options.max_pixels)


def tile_record(photo: Photo) -> bytes:
    """Empty for a file that the store cannot take."""
    try:
        return (tiles.build(photo) if isinstance(photo, Jpeg) else None) or b""
    except BadSample:  # Whether the file is served is for the ordinary decoder to say.
        return b""
