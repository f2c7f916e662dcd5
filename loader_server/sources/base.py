"""What every source offers. A source is opened once, in the fork server, and its workers inherit it by fork."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.config.fields import Section
from loader_server.config.identity import identity
from loader_server.config.model import DatasetConfig
from loader_server.sample.field import Field


class Source(ABC):
    size: int
    fingerprint: str
    """Stands for the samples' names, labels and order. Checkpoints hold it: no absolute path or time."""
    classes: Sequence[str] = ()
    category_ids: Sequence[int] = ()
    former_fingerprint = ""
    """What checkpoints of release 0.1.0 hold, where that differs."""
    persistent = False
    """Whether a worker that has made samples may go on into the next epoch, for a source that has state."""
    min_chunk = 1
    """How many samples a worker should be given at once, for a source that reads them concurrently."""

    @abstractmethod
    def name(self, index: int) -> str:
        """The sample's path, or whatever else names it in an error."""

    def content(self) -> str:
        """A cheap spot check of what the samples hold, the same wherever the data is copied."""
        return ""

    def fields(self) -> dict[str, Callable[[int], Any]]:
        """What a trainer can ask for by index besides the sample, such as "targets" and "paths"."""
        return {}


class ImageSource(Source):
    """Gives encoded images, which the server decodes, caches and transforms."""

    labels: NDArray[Any] | None = None
    """One number or one row of numbers for each sample."""

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The image file's bytes. An `OSError` is retried if it may pass."""

    @abstractmethod
    def file_version(self, index: int) -> bytes:
        """Cheap to get, and different whenever the sample's files have changed. Caches rely on it."""

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        """Make `version` show every change to these samples from before `pass_count` was reached.

        `pass_count` rises whenever a trainer connects or starts an epoch.
        """

    def is_being_written(self, index: int) -> bool:
        """Whether one of the sample's files changed a moment ago, and so may be incomplete."""
        return False

    def make_versions_last(self) -> None:
        """The versions will be saved, and so must also show a change between two runs of the server."""

    def labelling(self) -> str:
        """Stands for the labels and the classes in a fingerprint."""
        return digest(
            None if self.labels is None else xxhash.xxh3_64_hexdigest(self.labels.data), self.classes
        )

    def read_ahead(self, indices: Sequence[int]) -> None:
        """These samples are about to be read, in this order."""

    def annotations(self, index: int, height: int, width: int) -> Field | None:
        """The masks or boxes that go with an upright image of this size."""
        return None

    def sample(self, index: int, image: object, annotations: Field | None) -> object:
        """What the trainer gets, around the finished image."""
        return image if self.labels is None else (image, self.labels[index])

    def fields(self) -> dict[str, Callable[[int], Any]]:
        if (labels := self.labels) is None:
            return {"paths": self.name}
        return {"paths": self.name, "targets": lambda index: labels[index].tolist()}


class SampleSource(Source):
    """Gives finished samples."""

    @abstractmethod
    def get(self, index: int, seed: int, epoch: int) -> object:
        """The sample, made with every random generator set from the 64-bit `seed`."""


@dataclass(frozen=True)
class Context:
    """What a source may need to know while it opens."""

    name: str
    base: Path
    cache_dir: Path | None
    datasets: Mapping[str, DatasetConfig]
    specs: Mapping[str, "SourceSpec"]
    source_of: Callable[[str], Source]
    """The source of another dataset of the config, opened if it is not yet."""


class SourceSpec(Section):
    """A `source:` section."""

    type: str

    @functools.cached_property
    def identity(self) -> str:
        return identity(dict(self))

    def same_as(self, other: "SourceSpec | None") -> bool:
        """Whether the two say the same, and so share one source."""
        return other is not None and self.identity == other.identity

    @abstractmethod
    def open(self, context: Context) -> Source:
        """Build the index. Raises `ServerError` for what the user must fix."""
