"""Opens a sample's image from its encoded bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from loader_protocol.report import CacheReport
from loader_server.config.model import DatasetConfig
from loader_server.decode.formats import open_reader
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import ImageReader
from loader_server.sources.base import Source


@dataclass
class Decoder:
    source: Source
    options: DatasetConfig
    counts: CacheReport

    def __call__(self, index: int, read: Callable[[int], bytes]) -> LazyImage:
        self.counts.misses += 1
        return LazyImage.of(self.open(read(index)), "uint8", self.options.max_pixels)

    def open(self, data: bytes) -> ImageReader:
        return open_reader(data, self.options.exif == "apply", self.options.max_pixels)
