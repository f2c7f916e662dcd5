"""Keys in, samples out: the source, the deterministic prefix, the pixel cache, and the random transforms."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.cache.entries import Key
from loader_server.cache.pixels import PixelCache
from loader_server.intercept.session import activated
from loader_server.pipeline.decoder import Decoder
from loader_server.pipeline.description import CACHING, Description
from loader_server.pipeline.flatten import Flat, Stacked, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.results import DatasetSummary, Failure
from loader_server.pipeline.retries import Retries
from loader_server.runtime.inputs.reads import Reads
from loader_server.runtime.inputs.records import is_being_written
from loader_server.sample.field import Planes, Value
from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample
from loader_server.sources.base import SampleKey
from loader_server.sources.versions import FileVersions
from loader_server.transforms.chain import Chain, split_prefix
from loader_server.transforms.containers import run
from loader_server.transforms.transform import Draws


@dataclass
class Computation:
    """A chunk's samples, which are computed as they are taken, and what they were then made from."""

    samples: Iterable[Flat | Failure] | Stacked
    versions: NDArray[np.uint64]
    reads: Reads | None = None

    def basis(self) -> bytes:
        return pickle.dumps(self.reads) if self.reads else xxhash.xxh3_128_digest(self.versions.tobytes())


class Pipeline:
    def __init__(
        self,
        description: Description,
        summary: DatasetSummary,
        decoder: Decoder,
        versions: FileVersions,
        cache: PixelCache | None,
        retries: Retries,
    ) -> None:
        self.summary, self.source, self.decoder, self.retries = summary, decoder.source, decoder, retries
        # The user's code reaches the cache through its library calls, and not by index.
        self._versions, self._cache = versions, None if self.source.has_state else cache
        self._activated = activated(self.source.optimize, cache, decoder.counts)
        self._prefix, rest = split_prefix(description.transforms)
        self._chain = Chain(rest)
        self._split = self.source.splitter(decoder.options.max_pixels) if description.transforms else None
        self._columns = self.source.columns()
        salt = xxhash.xxh3_128_digest(f"{description.identity(CACHING)}{self.source.read_options}".encode())
        self._salt = np.frombuffer(salt, np.uint64)
        """A sample's key in the cache is this XOR the version of its files."""

    def compute(self, keys: Keys, cached: bool = True) -> Computation:
        """The samples may be views of the pixel cache, unless `cached` is false."""
        if self.source.has_state:
            reads = Reads()
            return Computation(self._each_of_user(keys, reads), np.zeros(0, np.uint64), reads)
        cache, indices = self._cache if cached else None, keys.indices
        # Only the files of which something is kept are looked up ahead, since that may cost a request each.
        kept = np.zeros(len(indices), bool)
        if cache:
            kept |= cache.holds(self._versions.last_seen(indices) ^ self._salt, any_shrink=True)
        versions = np.zeros((len(indices), 2), np.uint64)
        versions[kept] = self._versions.current(indices[kept], keys.pass_count)
        if cache and kept.all() and (stacked := self._stacked(keys, versions ^ self._salt, cache)):
            return Computation(stacked, versions)
        self.source.read_ahead(indices[~kept].tolist())
        return Computation(self._each(keys, versions, cache), versions)

    def listed(self, name: str, keys: Keys) -> Computation:
        """Labels, paths and the like travel as samples do."""
        values = map(self.source.lists()[name], keys.indices.tolist())
        return Computation(map(flatten, values), np.zeros(0, np.uint64))

    def is_cached(self, computation: Computation) -> bool:
        versions = computation.versions
        return bool(self._cache and versions.any() and self._cache.holds(versions ^ self._salt).all())

    def is_current(self, indices: NDArray[np.int64], pass_count: int, basis: bytes) -> bool:
        """Whether the files are still as they were for the computation that had this basis."""
        if self.source.has_state:
            return bool(basis and pickle.loads(basis).are_current())  # From a worker of this server.
        return Computation((), self._versions.current(indices, pass_count)).basis() == basis

    def _each_of_user(self, keys: Keys, reads: Reads) -> Iterator[Flat | Failure]:
        """The user's Dataset may give mere rows of numbers, so each microsecond counts."""
        source, epoch, seeds = self.source, keys.epoch, keys.seeds().tolist()
        draws = keys.draws(self._chain.draws).tolist() if self._split else None

        def one(index: int, row: int) -> Flat:
            if draws is None:
                flat = flatten(source.finished(index, seeds[row], epoch))
            else:
                sample = self._read(SampleKey(index, seeds[row], epoch))
                flat = flatten(source.arrange(self._chain(sample, draws[row])))
            arrays = flat.arrays
            # It may reuse a buffer, and only the first array is packed before the next read.
            for number in range(1, len(arrays)):
                if isinstance(array := arrays[number], np.ndarray):
                    arrays[number] = array.copy()
            return flat

        retries = self.retries.knowing(keys.known_bad, lambda index: is_being_written(reads.latest))
        with reads.tracking(), self._activated:
            yield from map(retries, itertools.repeat(one), keys.indices.tolist(), itertools.count())

    def _each(
        self, keys: Keys, versions: NDArray[np.uint64], cache: PixelCache | None
    ) -> Iterator[Flat | Failure]:
        known, (low, high) = versions.tolist(), self._salt.tolist()
        seeds, draws = keys.seeds().tolist(), keys.draws(self._chain.draws).tolist()

        def one(index: int, row: int) -> Flat:
            if not any(known[row]):
                known[row] = versions[row] = self._versions.before_read(index)
            cache_key = (known[row][0] ^ low, known[row][1] ^ high) if any(known[row]) else None
            return self._one(SampleKey(index, seeds[row], keys.epoch), draws[row], cache, cache_key)

        retries = self.retries.knowing(keys.known_bad, self.source.is_being_written)
        for row, index in enumerate(keys.indices.tolist()):
            yield retries(one, index, row)

    def _one(self, key: SampleKey, draws: Draws, cache: PixelCache | None, cache_key: Key | None) -> Flat:
        source, counts = self.source, self.decoder.counts
        misses, hit = counts.misses, None
        if cache and cache_key:
            hit = cache.get(
                cache_key, source.field_names, self.decoder.options.max_pixels, lambda: self._read(key)
            )
        sample = hit or self._read(key)
        if cache and cache_key and not hit:
            cache.keep(cache_key, sample)
        for name, column in self._columns.items():
            sample.fields[name] = Value(column[key.index])
        flat = flatten(source.arrange(self._chain(sample, draws)))
        if hit and counts.misses == misses:
            counts.hits += 1
        return flat

    def _read(self, key: SampleKey) -> Sample:
        sample = self.source.read(key, self.decoder)
        if self._split:
            sample = self._split(sample)
        if self._prefix:
            run(self._prefix, sample, ())
            # Also with no cache, so that later transforms see the same pixels with and without.
            sample.map_images(LazyImage.computed)
        return sample

    def _stacked(self, keys: Keys, cache_keys: NDArray[np.uint64], cache: PixelCache) -> Stacked | None:
        """Small images of one size go through the transforms all at once, if those allow."""
        if not self._chain.stackable or len(self.source.field_names) > 1:
            return None
        images = cache.stack(cache_keys)
        if images is None or (images := self._chain.on_stack(images, keys.draws(self._chain.draws))) is None:
            return None
        columns = {name: column[keys.indices] for name, column in self._columns.items()}
        first = {self.source.field_names[0]: Planes(images[0], self._chain.finish)}
        flat = flatten(self.source.arrange(first | {name: column[0] for name, column in columns.items()}))
        if flat.values:  # Text has no place in an array.
            return None
        self.decoder.counts.hits += len(images)
        return Stacked(len(images), flat.tree_spec, [Planes(images), *columns.values()])
