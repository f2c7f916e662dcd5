"""Keys in, samples out: the source, the deterministic prefix, the pixel cache, and the random transforms."""

import itertools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.cache.entries import Key
from loader_server.cache.pixels import PixelCache
from loader_server.errors import ServerError
from loader_server.intercept.session import activated
from loader_server.pipeline.decoder import Decoder
from loader_server.pipeline.description import CACHING, Description
from loader_server.pipeline.flatten import Flat, Stacked, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.read_ahead import ReadAhead
from loader_server.pipeline.results import DatasetSummary, Failure
from loader_server.pipeline.retries import Retries
from loader_server.pipeline.sizes import Sizes
from loader_server.runtime.inputs.reads import Reads
from loader_server.runtime.inputs.records import is_being_written
from loader_server.sample.field import Planes, Value
from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample
from loader_server.sources.base import SampleKey
from loader_server.sources.versions import FileVersions
from loader_server.transforms.containers import run
from loader_server.transforms.transform import Draws


@dataclass
class Computation:
    """A chunk's samples, which are computed as they are taken, and what they were then made from."""

    samples: Iterable[Flat | Failure] | Stacked
    versions: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    reads: Reads | None = None

    def basis(self) -> bytes:
        return pickle.dumps(self.reads) if self.reads else xxhash.xxh3_128_digest(self.versions.tobytes())


class _Changed(Exception):
    """A sample's files are no longer those of its key in the cache."""


class Pipeline:
    def __init__(
        self,
        description: Description,
        summary: DatasetSummary,
        decoder: Decoder,
        versions: FileVersions,
        cache: PixelCache | None,
        sizes: Sizes | None,
        retries: Retries,
    ) -> None:
        self.summary, self.source, self.decoder, self.retries = summary, decoder.source, decoder, retries
        self.cache = cache
        # The user's code reaches the cache through its library calls, and not by index.
        self._versions, self._cache = versions, None if self.source.has_state else cache
        self._activated = activated(self.source.optimize, cache, decoder.counts)
        self._recipe, self._sizes = description.recipe, sizes
        self._chain = self._recipe.chain("")
        """For the parameters of the chunk that is being computed."""
        self._split = self.source.splitter(decoder.options.max_pixels) if self._recipe.transforms else None
        self._columns = self.source.columns()
        self.on_read: Callable[[Sample], None] | None = None
        """Is shown each sample that is read, before any transform."""
        salt = xxhash.xxh3_128_digest(f"{description.identity(CACHING)}{self.source.read_options}".encode())
        self._salt = np.frombuffer(salt, np.uint64)
        """A sample's key in the cache is this XOR the version of its files."""

    def compute(self, keys: Keys, cached: bool = True, downloading: bool = False) -> Computation:
        """The samples may be views of the pixel cache, unless `cached` is false.

        `downloading` says that `download_ahead` has been called for them.
        """
        if refusal := self._take_params(keys):
            return refusal
        if self.cache:
            self.cache.fills_memory, self.cache.fills_disk = keys.will_recur, True
        if self.source.has_state:
            reads = Reads()
            return Computation(self._each_of_user(keys, reads), reads=reads)
        cache, indices = self._cache if cached else None, keys.indices
        versions = self._look_up(indices, keys.pass_count, cache)
        if cache and versions.any(1).all() and (stacked := self._stacked(keys, versions ^ self._salt, cache)):
            return Computation(stacked, versions)
        if not downloading:
            self._download(indices, versions, cache)
        return Computation(self._each(keys, versions, cache), versions)

    def download_ahead(self, indices: NDArray[np.int64]) -> None:
        """These samples are about to be computed one at a time."""
        self.source.refresh(indices.tolist(), 0)
        self._download(indices, self._look_up(indices, 0, self._cache), self._cache)

    def listed(self, name: str, keys: Keys) -> Computation:
        """Labels, paths and the like travel as samples do. "params" only tries the parameters."""
        values: Iterable[object]
        if name == "params":
            if refusal := self._take_params(keys):
                return refusal
            values = [None] * len(keys.indices)
        elif name == "sizes" and self._sizes:
            values = self._sizes.of(keys, self.retries.knowing(keys.known_bad, self.source.is_being_written))
        else:
            values = map(self.source.lists()[name], keys.indices.tolist())
        return Computation(value if isinstance(value, Failure) else flatten(value) for value in values)

    def is_cached(self, computation: Computation) -> bool:
        """Whether the pixel cache has the images of the chunk that was computed last."""
        versions, counts = computation.versions, self.decoder.counts
        # Hits on the disk count among the misses.
        if isinstance(computation.samples, Stacked) or counts.disk_hits * 2 > counts.misses:
            return True
        if self.source.has_state:  # Only the user's code knows their keys.
            return bool(self.cache and self.cache.takes_more if counts.misses else counts.hits)
        return bool(self._cache and versions.any() and self._cache.holds(versions ^ self._salt).all())

    def is_current(self, indices: NDArray[np.int64], pass_count: int, basis: bytes) -> bool:
        """Whether the files are still as they were for the computation that had this basis."""
        if self.source.has_state:
            return bool(basis and pickle.loads(basis).are_current())  # From a worker of this server.
        return Computation((), self._versions.current(indices, pass_count)).basis() == basis

    def _take_params(self, keys: Keys) -> Computation | None:
        """Gives a failure for each sample if the transforms refuse the values."""
        try:
            self._chain = self._recipe.chain(keys.params)
        except ServerError as error:
            message = f"{self.summary.info.name} cannot take the parameters {keys.params}. {error}"
            return Computation([Failure(message, replaceable=False)] * len(keys.indices))
        return None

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
        if self.cache:
            self.cache.finish_chunk(self.decoder.counts)

    def _look_up(
        self, indices: NDArray[np.int64], pass_count: int, cache: PixelCache | None
    ) -> NDArray[np.uint64]:
        """The versions of the files of which something may be kept. For others it is not worth a request."""
        versions, downloads = np.zeros((len(indices), 2), np.uint64), self.decoder.downloads
        if cache:
            seen = self._versions.last_seen(indices)
            if not self.source.is_remote and (cache.disk or seen[:, 0].all()):
                return self._versions.current(indices, pass_count)
            kept = cache.holds(seen ^ self._salt, any_shrink=True)
            if downloads:
                kept = kept | np.array([downloads.knows(index) for index in indices.tolist()])
            versions[kept] = self._versions.current(indices[kept], pass_count)
        return versions

    def _download(
        self, indices: NDArray[np.int64], versions: NDArray[np.uint64], cache: PixelCache | None
    ) -> None:
        kept = np.asarray(versions.any(1))
        if cache and (downloads := self.decoder.downloads):
            keys = versions ^ self._salt
            for row in np.flatnonzero(kept & ~cache.holds(keys, any_shrink=True)):
                kept[row] = downloads.holds(indices.item(row)) or cache.is_on_disk(tuple(keys[row].tolist()))
        self.source.read_ahead([index for index, _ in itertools.groupby(indices[~kept].tolist())])

    def _each(
        self, keys: Keys, versions: NDArray[np.uint64], cache: PixelCache | None
    ) -> Iterator[Flat | Failure]:
        known, (low, high) = versions.tolist(), self._salt.tolist()
        seeds, draws = keys.seeds().tolist(), keys.draws(self._chain.draws).tolist()

        def cache_key(row: int) -> Key | None:
            return (known[row][0] ^ low, known[row][1] ^ high) if any(known[row]) else None

        def one(index: int, row: int) -> Flat:
            if not any(known[row]):
                known[row] = versions[row] = list(self._versions.before_read(index))
            key = SampleKey(index, seeds[row], keys.epoch)
            tiers = cache.without_disk() if cache and row in late else cache

            def read() -> Sample:
                sample = passed_on.pop(row, None) or self._read(key)
                # A key outlasts this run, and a file may return to the version in it.
                if tiers and tiers.disk and (now := list(self._versions.before_read(index))) != known[row]:
                    known[row] = now
                    raise _Changed
                if indices[row + 1 : row + 2] == [index] and known[row + 1] in (known[row], [0, 0]):
                    sample.map_images(LazyImage.for_many_reads)
                    passed_on.clear()
                    passed_on[row + 1] = Sample(dict(sample.fields))
                    known[row + 1] = versions[row + 1] = known[row]
                return sample

            try:
                return self._one(key, read, draws[row], tiers, cache_key(row), begun.pop(row, None))
            except _Changed:
                return self._one(key, lambda: self._read(key), draws[row], None, None)

        indices = keys.indices.tolist()
        rows: Iterable[int] = range(len(indices))
        begun: dict[int, LazyImage] = {}
        late: set[int] = set()
        passed_on: dict[int, Sample] = {}
        """What a row has read, for the next if that has the same index. One decode then serves both."""
        if cache and cache.disk:
            ahead = ReadAhead(
                cache, len(self.source.field_names), self._chain, self.decoder.options.max_pixels
            )
            rows, begun, late = ahead.rows(list(map(cache_key, rows)), draws), ahead.begun, ahead.late
        retries = self.retries.knowing(keys.known_bad, self.source.is_being_written)
        for row in rows:
            yield retries(one, indices[row], row)
        if cache:
            cache.finish_chunk(self.decoder.counts)

    def _one(
        self,
        key: SampleKey,
        read: Callable[[], Sample],
        draws: Draws,
        cache: PixelCache | None,
        cache_key: Key | None,
        begun: LazyImage | None = None,
    ) -> Flat:
        source, counts = self.source, self.decoder.counts
        index, misses = key.index, counts.misses
        sample, hit = self._through(cache, cache_key, index, read) if cache and cache_key else (read(), False)
        for name, column in self._columns.items():
            sample.fields[name] = Value(column[index])
        source.complete(sample, key)
        if begun and hit and sum(type(field) is not Value for field in sample.fields.values()) == 1:
            sample.fields[source.field_names[0]] = begun.with_reader(sample.image.reader)
        else:  # Other fields must follow the transforms from their start.
            begun = None
        flat = flatten(source.arrange(self._chain(sample, draws, begun is not None)))
        if hit and counts.misses == misses:
            counts.hits += 1
        return flat

    def _through(
        self, cache: PixelCache, key: Key, index: int, read: Callable[[], Sample]
    ) -> tuple[Sample, bool]:
        """The sample, and whether the cache had it."""
        if downloads := self.decoder.downloads:
            downloads.note(index)
            cache.fills_disk = downloads.wants_pixels(index)
        if sample := cache.get(key, self.source.field_names, self.decoder.options.max_pixels, read):
            return sample, True
        began = time.thread_time()
        sample = read()
        seconds = time.thread_time() - began
        if downloads:
            sizes = (image.size for image in sample.of_type(LazyImage).values())
            seconds += downloads.keep(index, sum(3 * height * width for height, width in sizes))
            cache.fills_disk = downloads.wants_pixels(index)
        cache.keep(key, sample, seconds)
        return sample, False

    def _read(self, key: SampleKey) -> Sample:
        sample = self.source.read(key, self.decoder)
        if self._split:
            sample = self._split(sample)
        if self.on_read:
            self.on_read(sample)
        if prefix := self._recipe.prefix:
            run(prefix, sample, ())
            # Also with no cache, so that later transforms see the same pixels with and without.
            sample.map_images(LazyImage.computed)
        return sample

    def _stacked(self, keys: Keys, cache_keys: NDArray[np.uint64], cache: PixelCache) -> Stacked | None:
        """Small images of one size go through the transforms all at once, if those allow."""
        if not self._chain.stackable or self.source.completes or len(self.source.field_names) > 1:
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
