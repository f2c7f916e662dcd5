"""Opens a sample's image from its encoded bytes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from loader_protocol.report import CacheReport
from loader_server.cache.disk.tier import DiskCache
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import Conversion, open_reader
from loader_server.decode.tones import LowContrast
from loader_server.pipeline.downloads import Downloads
from loader_server.pipeline.survey import Survey, spread
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import ImageReader
from loader_server.sources.base import Source

_COMPARED = 16
"""How many samples decide whether a deep file with little contrast is the exception."""


@dataclass
class Decoder:
    source: Source
    options: DatasetConfig
    counts: CacheReport
    downloads: Downloads | None = None
    neighbour: DiskCache | None = None
    """The disk cache, if it is on the same disk as the files."""

    def __post_init__(self) -> None:
        self._how = Conversion.of(self.options)

    def __call__(self, index: int, read: Callable[[int], bytes], first: bool = True) -> LazyImage:
        self.counts.misses += 1
        began = time.monotonic()
        data = self.downloads.read(index, read) if self.downloads and first else read(index)
        if self.neighbour:
            self.neighbour.pacer.note_file(len(data), time.monotonic() - began)
        return LazyImage.of(self.open(data), "uint8", self.options.max_pixels)

    def open(self, data: bytes) -> ImageReader:
        try:
            return self._open(data)
        except LowContrast:
            survey = Survey(self.options)
            survey.look_at(self.source, spread(self.source.size, _COMPARED))
            if not survey.has_dark_frames:
                raise
        self._how = replace(self._how, dark_frames=True)
        return self._open(data)

    def _open(self, data: bytes) -> ImageReader:
        return open_reader(data, self.options.exif == "apply", self.options.max_pixels, self._how)
