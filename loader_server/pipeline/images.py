"""Makes the samples of an image source: decode, the leading steps, the memory cache, the random steps."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.cache.shelf import Shelf, ShelvedPhoto, ShelvingPhoto
from loader_server.decode.photo import Photo, Pixels
from loader_server.decode.self_check import check_window_decoder
from loader_server.pipeline.attempts import Attempts
from loader_server.pipeline.flatten import Flat, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.leaves import Stacked
from loader_server.pipeline.makers import Made, Maker
from loader_server.pipeline.reading import Reader
from loader_server.sources.base import ImageSource
from loader_server.sources.stamps import Stamps
from loader_server.transforms.annotations import Annotations
from loader_server.transforms.chain import Chain
from loader_server.transforms.nesting import run
from loader_server.transforms.picture import Picture
from loader_server.transforms.scene import Scene
from loader_server.transforms.step import Draws, Step


@dataclass
class ImageMaker(Maker):
    reader: Reader
    stamps: Stamps
    lead: tuple[Step, ...]
    """The steps before the first random one."""
    chain: Chain
    shelf: Shelf | None
    attempt: Attempts
    _versions: NDArray[np.uint64] = field(init=False)

    def make(self, keys: Keys, cached: bool = True) -> Made:
        source, counts = self.reader.source, self.reader.counts
        shelf = self.shelf if cached else None
        draws, unread = keys.draws(self.chain.draws), keys.indices
        kept = self.reader.may_be_stored(keys.indices)
        if shelf:
            kept |= shelf.knows(keys.indices)
        self._versions = versions = np.zeros(len(keys.indices), np.uint64)
        versions[kept] = self.stamps.current(keys.indices[kept], keys.visit)
        if shelf:
            shelf.review(keys.indices[kept], versions[kept])
            unread = keys.indices[~shelf.holds(keys.indices)]
            counts.hits += len(keys.indices)
            # A source with a `sample` of its own puts more around the image than a stack has room for.
            if not len(unread) and self.chain.stackable and type(source).sample is ImageSource.sample:
                images = shelf.stack(keys.indices, versions)
                if images is not None and (images := self.chain.on_stack(images, draws)) is not None:
                    labels = None if source.labels is None else source.labels[keys.indices]
                    return Stacked(images, self.chain.finish, labels)
        self.reader.read_ahead(unread.tolist())
        attempt = self.attempt.knowing(keys.known_bad, source.is_being_written)

        def one(index: int, row: int, draws: Draws) -> Flat:
            version = versions.item(row)
            if not version:
                versions[row] = version = self.stamps.before_read(index)
            return self._one(index, draws, shelf, version)

        rows = enumerate(zip(keys.indices.tolist(), draws.tolist(), strict=True))
        return (attempt(one, index, row, draws) for row, (index, draws) in rows)

    def basis(self) -> bytes:
        return xxhash.xxh3_128_digest(self._versions.tobytes())

    def is_current(self, indices: NDArray[np.int64], visit: int, basis: bytes) -> bool:
        return xxhash.xxh3_128_digest(self.stamps.current(indices, visit).tobytes()) == basis

    def holds(self, keys: Keys) -> bool:
        return self.shelf is not None and bool(self.shelf.holds(keys.indices).all())

    def _one(self, index: int, draws: Draws, shelf: Shelf | None, version: int) -> Flat:
        scene = self._shelved(index, shelf, version) if shelf else self._fresh(index)
        image = self.chain(scene, draws)
        return flatten(self.reader.source.sample(index, image, scene.annotations))

    def _fresh(self, index: int) -> Scene:
        self.reader.counts.misses += 1
        # Only the window decoder can read the tile store.
        photo = self.reader.open(index) if check_window_decoder() else self.reader.from_source(index)
        scene = self._scene(photo, self.reader.source.annotations(index, photo.height, photo.width))
        if self.lead:
            run(self.lead, scene, ())
            # Settled here even with no cache, so that later steps see the same pixels with and without.
            if not scene.stretched:
                scene.show(scene.pixels())
        return scene

    def _scene(self, photo: Photo, annotations: Annotations | None) -> Scene:
        return Scene(Picture.of(photo), annotations, max_pixels=self.reader.options.max_pixels)

    def _shelved(self, index: int, shelf: Shelf, version: int) -> Scene:
        if facts := shelf.facts(index, version):
            with contextlib.suppress(LookupError):
                photo = ShelvedPhoto(
                    shelf, index, facts, lambda: self._shelving(index, shelf, version).picture.photo
                )
                return self._scene(photo, shelf.annotations(index, facts))
        return self._shelving(index, shelf, version)

    def _shelving(self, index: int, shelf: Shelf, version: int) -> Scene:
        self.reader.counts.hits -= 1
        scene = self._fresh(index)
        photo, annotations = scene.picture.photo, scene.annotations

        def keep(shrink: int, pixels: Pixels) -> None:
            shelf.put(index, version, photo, shrink, pixels, annotations)

        if scene.result is None and not scene.stretched:
            scene.picture = Picture.of(ShelvingPhoto(photo, shelf.memory, keep))
        return scene
