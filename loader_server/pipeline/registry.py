"""Builds every dataset of a config: its source, its transforms, and the caches that they share."""

import ctypes
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import cv2

from loader_protocol.hashing import digest
from loader_protocol.messages import MAX_INDEX, DatasetInfo
from loader_protocol.report import CacheReport
from loader_protocol.text import suggest
from loader_server.cache.memory import MemoryCache
from loader_server.cache.pixels import libraries, open_cache
from loader_server.config.model import Config
from loader_server.config.params import defaults
from loader_server.config.reader import find_edit
from loader_server.decode.extensions import EXTENSIONS
from loader_server.decode.self_check import check_window_decoder
from loader_server.errors import ServerError
from loader_server.intercept.session import install
from loader_server.pipeline.decoder import Decoder
from loader_server.pipeline.description import RECIPE, Description
from loader_server.pipeline.downloads import Downloads
from loader_server.pipeline.pipeline import Pipeline
from loader_server.pipeline.recipe import Recipe
from loader_server.pipeline.results import DatasetSummary, Inspected
from loader_server.pipeline.retries import Retries
from loader_server.pipeline.sizes import FOLDER, Sizes
from loader_server.pipeline.survey import check_images
from loader_server.runtime.inputs.recorder import Recorder
from loader_server.runtime.inputs.records import Inputs, count_changes
from loader_server.runtime.logs import log
from loader_server.runtime.open_files import reopened_after_fork
from loader_server.sources.base import Context, Source
from loader_server.sources.labels.classes import check_splits
from loader_server.sources.python import PythonSpec
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.urls import redact
from loader_server.sources.table import parse_source
from loader_server.sources.versions import FileVersions

_USER_CODE = "user code"
"""Modules are imported once, and may remember what they read. So all user code shares one set of inputs."""
_COMPARED_FILES = 64


class DatasetRegistry:
    """Checks all sections at once, so that a typing mistake does not wait for an index to be built."""

    def __init__(
        self, config: Config, memory: MemoryCache | None = None, earlier: Mapping[str, Inputs] | None = None
    ) -> None:
        """`earlier` holds each dataset's inputs from a build that this one must repeat."""
        cv2.setNumThreads(0)  # A worker has one compute thread, and the fork server must have no others.
        check_window_decoder()
        self.counts = CacheReport()
        self.memory = memory
        self.cache = open_cache(config.settings.cache, memory)
        self._config = config
        self._cache_dir = Path(folder) if (folder := config.settings.cache.dir) else None
        self._earlier = earlier or {}
        self._replayed = Inputs.union(self._earlier.values())
        self._inputs: defaultdict[str, Inputs] = defaultdict(Inputs)
        self._owners: dict[str, set[str]] = {}
        """For each source, the keys of `_inputs` that it depends on."""
        self._specs, self._recipes = {}, {}
        for name, section in config.settings.datasets.items():
            with self._recording(_USER_CODE):
                self._specs[name] = parse_source(section.source, f"datasets.{name}.source", config.base)
                self._recipes[name] = Recipe(name, section, config.base)
            with _blaming(name):
                self._recipes[name].chain("")  # It refuses some orders of transforms.
        self._sources: dict[str, Source | None] = {}
        self._datasets: dict[str, Pipeline] = {}
        self._file_versions: dict[Source, FileVersions] = {}

    def source(self, name: str) -> Source:
        """Datasets with equal `source:` sections share one."""
        if name not in self._specs:
            raise ServerError(f"There is no dataset {name!r}. {suggest(name, self._specs)}")
        key = self._specs[name].identity
        if key not in self._sources:
            self._sources[key] = None
            try:
                self._sources[key] = self._open(name)
            except ServerError:
                del self._sources[key]
                raise
        if (source := self._sources[key]) is None:
            raise ServerError(f"the source of {name!r} depends on itself.")
        return source

    def dataset(self, name: str) -> Pipeline:
        if name not in self._datasets:
            if not self._datasets and not self._earlier:
                check_splits(self._specs, self.source)
            with _blaming(name):
                self._datasets[name] = self._build(name)
            _give_back_heap()
        return self._datasets[name]

    def inputs(self, name: str) -> Inputs:
        if name in self._earlier:
            return self._earlier[name]
        return Inputs.union(self._inputs[owner] for owner in sorted(self._owners_of(name)))

    def inspect(self, name: str) -> Inspected:
        """What a new trainer must be told. `name` may be that of a dataset which an edit has added."""
        inputs = self.inputs(name) if name in self._specs else Inputs()
        added, removed, example = count_changes(inputs.listings.values(), EXTENSIONS)
        warning = (
            f"{name}: {added:,} file(s) were added and {removed:,} removed since the server listed them, such "
            f"as {example}. It serves the list that it made then: restart it to use the files as they are now."
        )
        return Inspected(find_edit(self._config, name, inputs), warning if example else "")

    def _open(self, name: str) -> Source:
        spec, config = self._specs[name], self._config
        owner = _USER_CODE if isinstance(spec, PythonSpec) else spec.identity
        owners = self._owners[spec.identity] = {owner}

        def source_of(other: str) -> Source:
            source = self.source(other)
            owners.update(self._owners[self._specs[other].identity])
            return source

        context = Context(
            name, config.base, self._cache_dir, config.settings.datasets, self._specs, source_of
        )
        with _blaming(name), self._recording(owner):
            source = spec.open(context)
            if not 0 < source.size <= MAX_INDEX // 2:
                raise ServerError(f"it has {source.size:,} samples; 1 to {MAX_INDEX // 2:,} can be served.")
        for omission in () if self._earlier else source.omissions():
            log.warning("%s: left out %s.", name, omission)
        return source

    def _owners_of(self, name: str) -> set[str]:
        runs_user_code = self._specs[name].runs_user_code or any(
            t.runs_user_code for t in self._recipes[name].transforms
        )
        return self._owners[self._specs[name].identity] | ({_USER_CODE} if runs_user_code else set())

    @contextmanager
    def _recording(self, owner: str) -> Iterator[None]:
        def is_no_input(path: str) -> bool:
            if owner != _USER_CODE:  # A source looks at some images, but serves each as it then is.
                return is_image(path) or bool(self._cache_dir and Path(path).is_relative_to(self._cache_dir))
            # Libraries keep their settings, and tokens that rotate, in hidden folders at home.
            return Path(path).is_relative_to(Path.home()) and _is_hidden(Path(path), self._config.base)

        with Recorder(self._inputs[owner], is_no_input, self._replayed).running():
            if owner == _USER_CODE:
                with reopened_after_fork():
                    yield
            else:
                yield

    def _build(self, name: str) -> Pipeline:
        source, description = self.source(name), self._describe(name)
        if source.has_state:
            if stated := description.options.model_fields_set & {"range", "background", "pages", "bands"}:
                raise ServerError(f"`{min(stated)}` cannot apply, since your Dataset decodes its own images.")
        elif not self._earlier:
            check_images(source, description.options)
        if source.optimize != "none":
            install()  # Only now, since it looks at which libraries the user's code has imported.
        if source not in self._file_versions:
            self._file_versions[source] = FileVersions(source)
            if self.cache and self.cache.disk:
                source.make_versions_last()
        return Pipeline(
            description,
            _summarise(name, source, description),
            self._decoder(source, description),
            self._file_versions[source],
            self.cache,
            self._sizes(source, description),
            Retries(name, source.name, self._config.settings.sample_timeout / 3),
        )

    def _decoder(self, source: Source, description: Description) -> Decoder:
        decoder = Decoder(source, description.options, self.counts)
        if disk := self.cache and self.cache.disk:
            first = source.name(0)  # A shard's samples are named PATH#MEMBER.
            if source.is_remote:
                decoder.downloads = Downloads(source, disk)
            elif disk.is_beside(first) or disk.is_beside(first.rpartition("#")[0]):
                decoder.neighbour = disk
        return decoder

    def _sizes(self, source: Source, description: Description) -> Sizes | None:
        if not source.images:
            return None
        # Until a remote file is downloaded, only versions that are made to last show a change to it.
        versioned = not source.is_remote or (self.cache and self.cache.disk)
        name = digest(description.source.identity, description.options.exif)
        path = self._cache_dir / FOLDER / name / "sizes" if self._cache_dir and versioned else None
        return Sizes(
            source.images, description.options, self._file_versions[source] if versioned else None, path
        )

    def _describe(self, name: str) -> Description:
        read = self._inputs[_USER_CODE].files.values() if _USER_CODE in self._owners_of(name) else ()
        code = sorted(file.digest for file in read if file.path.endswith(".py"))
        files = {
            os.path.relpath(file.path, self._config.base): file.digest or f"{file.version[0]:,} bytes"
            for file in read
            if not file.path.endswith(".py")
        }
        return Description(
            self._specs[name], self._recipes[name], self._config.settings.datasets[name], code, files
        )


def _summarise(name: str, source: Source, description: Description) -> DatasetSummary:
    params = description.options.params
    info = DatasetInfo(
        name,
        source.size,
        source.fingerprint,
        source.content(),
        description.identity(RECIPE),
        libraries(),
        list(source.classes),
        list(source.category_ids),
        [*source.lists(), *(["sizes"] if source.images else []), *(["params"] if params else [])],
        random=source.has_state or description.recipe.chain("").draws > 0,
        files=dict(itertools.islice(description.files.items(), _COMPARED_FILES)),
        former_fingerprint=source.former_fingerprint,
        max_bad=description.options.max_bad,
        params=defaults(params),
    )
    return DatasetSummary(
        info, source.min_chunk, source.has_state, source.persistent, description.identity(), params=params
    )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if str(error).startswith("datasets."):
            raise
        raise ServerError(redact(f"datasets.{name}: {error}")) from None


def _is_hidden(path: Path, base: Path) -> bool:
    """Whether the way from the config's folder to the file leads into a hidden folder."""
    return any(part[0] == "." and part != ".." for part in Path(os.path.relpath(path, base)).parts)


def _give_back_heap() -> None:
    """glibc would keep what building a large index has freed, which is about as much as the index."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
