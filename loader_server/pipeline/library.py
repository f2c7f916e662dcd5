"""Builds every dataset of a config: its source, its steps, and the caches that they share."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import cv2
from PIL import features

from loader_protocol.hashing import digest
from loader_protocol.messages import MAX_INDEX, DatasetInfo
from loader_protocol.report import CacheReport
from loader_protocol.text import suggest
from loader_server.cache.memory import Memory
from loader_server.cache.shelf import Shelf
from loader_server.cache.store import Store
from loader_server.config.edits import file_version
from loader_server.config.model import Config
from loader_server.decode.self_check import check_window_decoder
from loader_server.errors import ServerError
from loader_server.pipeline.attempts import Attempts
from loader_server.pipeline.images import ImageMaker
from loader_server.pipeline.makers import FieldMaker, Maker, SampleMaker
from loader_server.pipeline.reading import Reader
from loader_server.pool.orders import Offer
from loader_server.sources.base import Context, ImageSource, SampleSource, Source
from loader_server.sources.table import parse_source
from loader_server.transforms import resample
from loader_server.transforms.chain import Chain, split_lead
from loader_server.transforms.nesting import describe
from loader_server.transforms.table import parse_steps


@dataclass
class Dataset:
    source: Source
    makers: dict[str, Maker]
    """By field. The samples themselves are under ""."""
    offer: Offer


class Library:
    """Checks all sections at once, so that a typing mistake does not wait for an index to be built."""

    def __init__(self, config: Config, memory: Memory | None = None) -> None:
        cv2.setNumThreads(0)  # A loader has one compute thread, and the template must have no others.
        check_window_decoder()
        self.counts = CacheReport()
        self.memory = memory
        self._config = config
        self._cache_dir = Path(folder) if (folder := config.settings.cache.dir) else None
        self._specs, self._steps, self._chains = {}, {}, {}
        for name, section in config.settings.datasets.items():
            self._specs[name] = parse_source(section.source, f"datasets.{name}.source", config.base)
            self._steps[name] = parse_steps(section.transforms, f"datasets.{name}.transforms", config.base)
            with _blaming(name):
                self._chains[name] = Chain(split_lead(self._steps[name])[1])
        self._sources: dict[str, Source | None] = {}
        self._stores: dict[Source, Store] = {}
        self._shelves: dict[tuple[Source, str], Shelf] = {}

    def source(self, name: str) -> Source:
        """Datasets with equal `source:` sections share one."""
        if name not in self._specs:
            raise ServerError(f"There is no dataset {name!r}. {suggest(name, self._specs)}")
        key = digest(self._specs[name].model_dump())
        if key not in self._sources:
            self._sources[key] = None
            config = self._config
            context = Context(
                name, config.base, self._cache_dir, config.settings.datasets, self._specs, self.source
            )
            with _blaming(name):
                self._sources[key] = opened = self._specs[name].open(context)
                if not 0 < opened.size <= MAX_INDEX // 2:
                    raise ServerError(
                        f"it has {opened.size:,} samples; 1 to {MAX_INDEX // 2:,} can be served."
                    )
        if (source := self._sources[key]) is None:
            raise ServerError(f"the source of {name!r} depends on itself.")
        return source

    def dataset(self, name: str) -> Dataset:
        source, steps, options = self.source(name), self._steps[name], self._config.settings.datasets[name]
        makers: dict[str, Maker] = {field: FieldMaker(get) for field, get in source.fields().items()}
        paths = [*source.watched, *(path for step in steps for path in step.watched)]
        watched = {path: file_version(path) for path in paths}
        code = [version for path, version in watched.items() if path.endswith(".py")]
        recipe = digest(describe(steps), options.model_dump(exclude={"source", "transforms"}), code)
        info = DatasetInfo(
            name, source.size, source.fingerprint, source.content(), recipe, _libraries(),
            list(source.classes), list(source.category_ids), list(makers),
            random=isinstance(source, SampleSource) or self._chains[name].draws > 0,
        )  # fmt: skip
        with _blaming(name):
            makers[""] = self._maker(name, source)
        _give_back_heap()
        return Dataset(source, makers, Offer(info, source.min_chunk, watched))

    def _maker(self, name: str, source: Source) -> Maker:
        options = self._config.settings.datasets[name]
        attempt = Attempts(name, source.name, self._config.settings.sample_timeout / 3)
        if isinstance(source, SampleSource):
            if self._steps[name]:
                raise ServerError("this source makes finished samples. Give its Dataset the transforms.")
            return SampleMaker(source, attempt)
        assert isinstance(source, ImageSource)
        lead = split_lead(self._steps[name])[0]
        if self._cache_dir and source not in self._stores:
            source.make_stamps_last()
            self._stores[source] = Store(self._cache_dir, source.size, source.name)
        key = source, digest(describe(lead), options.exif, options.max_pixels)
        if self.memory and key not in self._shelves:
            self._shelves[key] = Shelf(self.memory, source.size)
        reader = Reader(source, options, self._stores.get(source), self.counts)
        return ImageMaker(reader, lead, self._chains[name], self._shelves.get(key), attempt)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if str(error).startswith("datasets."):
            raise
        raise ServerError(f"datasets.{name}: {error}") from None


def _give_back_heap() -> None:
    """glibc would keep what building a large index has freed, which is about as much as the index."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _libraries() -> str:
    resizer = f"cykooz.resizer {version('cykooz.resizer')}" if resample.HAS_SIMD else "no SIMD resizer"
    jpeg = features.version("libjpeg_turbo") or features.version("jpg")
    return (
        f"loader-server {version('loader-server')}, Pillow {version('pillow')}, libjpeg {jpeg}, "
        f"OpenCV {cv2.__version__}, {resizer}"
    )
