"""Makes the samples of an image source."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.cache.index import CachedReader, CacheIndex, CachingReader
from loader_server.decode.self_check import check_window_decoder
from loader_server.pipeline.flatten import Flat, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.pipeline import Made, Pipeline
from loader_server.pipeline.reading import Reader
from loader_server.pipeline.retries import Retries
from loader_server.sample.field import Field
from loader_server.sample.image import LazyImage
from loader_server.sample.outputs import Stacked
from loader_server.sample.reader import ImageReader, Pixels
from loader_server.sample.sample import Sample
from loader_server.sources.base import ImageSource
from loader_server.sources.versions import FileVersions
from loader_server.transforms.chain import Chain
from loader_server.transforms.nesting import run
from loader_server.transforms.transform import Draws, Transform


@dataclass
class ImagePipeline(Pipeline):
    reader: Reader
    file_versions: FileVersions
    prefix: tuple[Transform, ...]
    """The transforms before the first random one."""
    chain: Chain
    cache: CacheIndex | None
    attempt: Retries
    _versions: NDArray[np.uint64] = field(init=False)

    def make(self, keys: Keys, cached: bool = True) -> Made:
        source, counts = self.reader.source, self.reader.counts
        cache = self.cache if cached else None
        draws, unread = keys.draws(self.chain.draws), keys.indices
        kept = self.reader.may_be_stored(keys.indices)
        if cache:
            kept |= cache.knows(keys.indices)
        self._versions = versions = np.zeros(len(keys.indices), np.uint64)
        versions[kept] = self.file_versions.current(keys.indices[kept], keys.pass_count)
        if cache:
            cache.review(keys.indices[kept], versions[kept])
            unread = keys.indices[~cache.holds(keys.indices)]
            counts.hits += len(keys.indices)
            # A source with a `sample` of its own puts more around the image than a stack has room for.
            if not len(unread) and self.chain.stackable and type(source).sample is ImageSource.sample:
                images = cache.stack(keys.indices, versions)
                if images is not None and (images := self.chain.on_stack(images, draws)) is not None:
                    labels = None if source.labels is None else source.labels[keys.indices]
                    return Stacked(images, self.chain.finish, labels)
        self.reader.read_ahead(unread.tolist())
        attempt = self.attempt.knowing(keys.known_bad, source.is_being_written)

        def one(index: int, row: int, draws: Draws) -> Flat:
            version = versions.item(row)
            if not version:
                versions[row] = version = self.file_versions.before_read(index)
            return self._one(index, draws, cache, version)

        rows = enumerate(zip(keys.indices.tolist(), draws.tolist(), strict=True))
        return (attempt(one, index, row, draws) for row, (index, draws) in rows)

    def basis(self) -> bytes:
        return xxhash.xxh3_128_digest(self._versions.tobytes())

    def is_current(self, indices: NDArray[np.int64], pass_count: int, basis: bytes) -> bool:
        return xxhash.xxh3_128_digest(self.file_versions.current(indices, pass_count).tobytes()) == basis

    def holds(self, keys: Keys) -> bool:
        return self.cache is not None and bool(self.cache.holds(keys.indices).all())

    def _one(self, index: int, draws: Draws, cache: CacheIndex | None, version: int) -> Flat:
        sample = self._cached(index, cache, version) if cache else self._fresh(index)
        image = self.chain(sample, draws)
        return flatten(self.reader.source.sample(index, image, sample.annotations))

    def _fresh(self, index: int) -> Sample:
        self.reader.counts.misses += 1
        # Only the window decoder can read the tile store.
        image_reader = self.reader.open(index) if check_window_decoder() else self.reader.from_source(index)
        sample = self._scene(
            image_reader, self.reader.source.annotations(index, image_reader.height, image_reader.width)
        )
        if self.prefix:
            run(self.prefix, sample, ())
            # Settled here even with no cache, so that later transforms see the same pixels with and without.
            if not sample.stretched:
                sample.show(sample.pixels())
        return sample

    def _scene(self, image_reader: ImageReader, annotations: Field | None) -> Sample:
        return Sample(LazyImage.of(image_reader), annotations, max_pixels=self.reader.options.max_pixels)

    def _cached(self, index: int, cache: CacheIndex, version: int) -> Sample:
        if facts := cache.facts(index, version):
            with contextlib.suppress(LookupError):
                image_reader = CachedReader(
                    cache, index, facts, lambda: self._caching(index, cache, version).picture.image_reader
                )
                return self._scene(image_reader, cache.annotations(index, facts))
        return self._caching(index, cache, version)

    def _caching(self, index: int, cache: CacheIndex, version: int) -> Sample:
        self.reader.counts.hits -= 1
        sample = self._fresh(index)
        image_reader, annotations = sample.picture.image_reader, sample.annotations

        def keep(shrink: int, pixels: Pixels) -> None:
            cache.put(index, version, image_reader, shrink, pixels, annotations)

        if sample.result is None and not sample.stretched:
            sample.picture = LazyImage.of(CachingReader(image_reader, cache.memory, keep))
        return sample
