"""Fills the tile store ahead of time. What is already there is checked and kept, so a run can be continued."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from loader_server.cli.parallel_map import ParallelMap, open_registry
from loader_server.config.model import Config
from loader_server.decode import libjpeg
from loader_server.errors import ServerError
from loader_server.pipeline.images import ImagePipeline
from loader_server.pipeline.reading import tile_record
from loader_server.pipeline.registry import Dataset
from loader_server.pipeline.results import Failure
from loader_server.sources.base import Source

Outcome = Literal["added", "kept", "declined"]


@dataclass
class Tally:
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    bad: dict[int, str] = field(default_factory=dict)


@dataclass
class Tiling:
    """The work for one source."""

    name: str
    config: Config
    dataset: Dataset
    maker: ImagePipeline

    @property
    def size(self) -> int:
        return self.dataset.source.size

    def run(self, advance: Callable[[], None]) -> Tally:
        tally = Tally()
        with closing(ParallelMap(self.dataset, self.config.settings, self._visit).run()) as results:
            for index, result in results:
                if isinstance(result, OSError):
                    raise ServerError(
                        f"Cannot add to the tile store in {self.config.settings.cache.dir}: {result.strerror}. "
                        "It takes about as much room as the JPEGs. Make room or move cache.dir, then run "
                        "prepare again; what is stored so far is kept."
                    )
                if isinstance(result, Failure):
                    tally.bad[index] = result.message
                else:
                    tally.outcomes[result] += 1
                advance()
        return tally

    def _visit(self, index: int) -> Outcome | Failure | OSError:
        return self.maker.attempt(self._store, index)

    def _store(self, index: int) -> Outcome | OSError:
        """A write error is returned: if raised, it would be blamed on the sample."""
        reader = self.maker.reader
        assert reader.store
        file_version = reader.source.file_version(index)
        if (known := reader.store.get(index, file_version)) is not None:
            return "kept" if known else "declined"
        record = tile_record(reader.from_source(index))
        try:
            reader.store.put(index, file_version, record)
        except OSError as error:
            return error
        if reader.store.get(index, file_version) is None:
            raise TimeoutError("another process holds the tile store's lock")
        return "added" if record else "declined"


def tilings(config: Config, names: list[str]) -> Iterator[Tiling]:
    """The work for these datasets, with each source once and those that the server does not decode left out."""
    if config.settings.cache.dir is None:
        raise ServerError(
            f"{config.path} names no folder for the tile store. Add `cache: {{dir: FOLDER}}`, on a fast disk "
            "with about as much room as the JPEGs take."
        )
    registry, seen = open_registry(config), set[Source]()
    if not libjpeg.AVAILABLE:
        raise ServerError(
            "The tile store needs the libjpeg-turbo in Pillow's wheel. Install Pillow with pip."
        )
    for name in names:
        dataset = registry.dataset(name)
        maker = dataset.makers[""]
        if isinstance(maker, ImagePipeline) and dataset.source not in seen:
            assert maker.reader.store
            if not maker.reader.store.writable:
                raise ServerError(
                    f"The tile store in {config.settings.cache.dir} is read-only for this user."
                )
            seen.add(dataset.source)
            yield Tiling(name, config, dataset, maker)
