"""What every source offers. A source is opened once, in the fork server, and its workers inherit it by fork."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.config.fields import Section
from loader_server.config.identity import identity
from loader_server.config.model import DatasetConfig
from loader_server.errors import BadSample, ServerError
from loader_server.intercept.session import Optimize
from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample


class SampleKey(NamedTuple):
    index: int  # type: ignore[assignment]
    seed: int
    """64 bits, from which all of the sample's randomness must follow."""
    epoch: int


class Decode(Protocol):
    def __call__(self, index: int, read: Callable[[int], bytes], first: bool = True) -> LazyImage:
        """Opens an image of this sample, given a function from the index to its encoded bytes."""


class Source(ABC):
    size: int
    fingerprint: str
    """Stands for the samples' names, labels and order. Checkpoints hold it: no absolute path or time."""
    former_fingerprint = ""
    """What checkpoints of release 0.1.0 hold, where that differs."""
    field_names: tuple[str, ...] = ("image",)
    """The fields that `read` gives."""
    read_options = ""
    """Stands for whatever decides those fields besides `file_version`."""
    labels: NDArray[Any] | None = None
    """One number or one row of numbers for each sample."""
    classes: Sequence[str] = ()
    category_ids: Sequence[int] = ()
    min_chunk = 1
    """How many samples a worker should be given at once, for a source that reads them concurrently."""
    reads_more_files = False
    """Whether `read` opens files besides the first that it gives to `decode`."""
    has_state = False
    """Whether `read` runs the user's code, which may read any file and change its worker."""
    persistent = False
    """Whether such a worker may go on into the next epoch."""
    completes = False
    """Whether `complete` has anything to do."""
    optimize: Optimize = "none"
    """How far the library calls in that code may be sped up. The pipeline sees to it."""

    @functools.cached_property
    def left_out(self) -> Counter[str]:
        """How many of the user's things are not served, by what they are: "objects marked as crowds"."""
        return Counter()

    def omissions(self) -> list[str]:
        """`left_out` in words, the largest first."""
        return [f"{reason}: {count:,}" for reason, count in self.left_out.most_common() if count]

    @property
    def is_remote(self) -> bool:
        """Only downloads are worth reading concurrently."""
        return self.min_chunk > 1

    @property
    def images(self) -> "EncodedSource | None":
        """The files of each sample's first image, which tell its size."""
        return None

    @abstractmethod
    def name(self, index: int) -> str:
        """The sample's path, or whatever else names it in an error."""

    @abstractmethod
    def read(self, key: SampleKey, decode: Decode) -> Sample:
        """The fields that come from files. An `OSError` is retried if it is transient."""

    def finished(self, index: int, seed: int, epoch: int) -> object:
        """For a source that `has_state`: what the trainer gets if there are no transforms."""
        raise NotImplementedError

    def splitter(self, max_pixels: int) -> Callable[[Sample], Sample]:
        """For a dataset with transforms: makes what `read` gives into the typed fields that those act on."""
        return lambda sample: sample

    def columns(self) -> dict[str, NDArray[Any]]:
        """The other fields, which the index holds. Each has a row for every sample."""
        return {} if self.labels is None else {"label": self.labels}

    def complete(self, sample: Sample, key: SampleKey) -> None:
        """Adds or changes fields that no array holds, after the cache and before the random transforms."""

    def arrange(self, outputs: dict[str, Any]) -> object:
        """What the trainer gets, given what each field has become. It keeps their order."""
        values = tuple(outputs.values())
        return values if len(values) > 1 else values[0]

    def lists(self) -> dict[str, Callable[[int], Any]]:
        """What a trainer can ask for by index besides the sample."""
        if (labels := self.labels) is None:
            return {"paths": self.name}
        return {"paths": self.name, "targets": lambda index: labels[index].tolist()}

    def labelling(self) -> str:
        """Stands for the labels and the classes in a fingerprint."""
        return digest(
            None if self.labels is None else xxhash.xxh3_64_hexdigest(self.labels.data), self.classes
        )

    def content(self) -> str:
        """A cheap spot check of what the samples hold, the same wherever the data is copied."""
        return ""

    def file_version(self, index: int) -> bytes:
        """Cheap to get, and the same only for the same files in the same state. Without one, nothing is cached."""
        return b""

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        """Make `file_version` show every change to these samples from before the count of passes reached this."""

    def make_versions_last(self) -> None:
        """The versions will be saved, and so must also show a change between two runs of the server."""

    def is_being_written(self, index: int) -> bool:
        """Whether one of the sample's files changed a moment ago, and so may be incomplete."""
        return False

    def read_ahead(self, indices: Sequence[int]) -> None:
        """These samples are about to be read, in this order."""


class EncodedSource(Source):
    """Each sample is a run of bytes: a file, a member of a tar file, or a cell of a table."""

    @abstractmethod
    def read_bytes(self, index: int) -> bytes: ...

    def read_start(self, index: int, count: int) -> bytes:
        """The first `count` bytes, or all of them."""
        return self.read_bytes(index)

    @property
    def images(self) -> "EncodedSource":
        return self

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        return Sample({"image": decode(key.index, self.read_bytes)})


@contextmanager
def blaming_file(has_file: str) -> Iterator[None]:
    """For a fault in a file other than the one that names the sample. `has_file` is like "has the mask m.png"."""
    try:
        yield
    except (BadSample, ServerError) as error:
        raise type(error)(f"{has_file}, which {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise BadSample(f"{has_file}, which cannot be read ({error.strerror})") from None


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

    @property
    def runs_user_code(self) -> bool:
        """Whether checking the section has loaded code of the user's, which then runs for each sample."""
        return False

    def same_as(self, other: "SourceSpec | None") -> bool:
        """Whether the two say the same, and so share one source."""
        return other is not None and self.identity == other.identity

    @abstractmethod
    def open(self, context: Context) -> Source:
        """Build the index. Raises `ServerError` for what the user must fix."""
