"""What the server and its own child processes say to each other. No peer's bytes ever get here."""

from collections.abc import Callable
from typing import NamedTuple

from loader_protocol.report import Profile
from loader_server.config.model import Config
from loader_server.pipeline.results import DatasetSummary, Failure, PackedRun

INDEX_BITS = 31
"""A key is `position << INDEX_BITS | index`."""
INDEX_MASK = (1 << INDEX_BITS) - 1
MAX_NAMES = 24
"""The most functions that the profile of a chunk lists."""


class Build(NamedTuple):
    """The answer is `Built`, or a `ServerError`."""

    config: Config
    names: list[str]
    earlier: bytes
    """`Built.record` of the first build, if this one must give the same datasets."""


class Built(NamedTuple):
    summaries: dict[str, DatasetSummary]
    record: bytes
    lost: dict[str, str]
    """The datasets that cannot be built as they were before, each with the reason."""


class Forked(NamedTuple):
    pid: int
    """0 if the system refused."""


class CacheUse(NamedTuple):
    used: int
    limit: int
    disk_used: int
    disk_limit: int


class Task(NamedTuple):
    """Compute these samples. The answer is `Done`."""

    dataset: str
    field: str
    seed: int
    epoch: int
    keys: list[int]
    pass_count: int
    slab: slice
    known_bad: frozenset[int]
    """Indices that have failed before, and so are not waited for."""
    verdict: str
    """If set, the one sample is not tried again: the worker only reports it by name, for this reason."""
    traced: bool = False
    """Whether `Done.profile` is to say where the time went."""
    argument: bytes = b""
    """That of the request's `Fetch`."""
    state: bytes = b""
    """The last `Done.state` from a worker with this `WorkerId`, for one that takes its place."""
    will_recur: bool = True
    params: str = ""


class Recheck(NamedTuple):
    """Whether finished chunks are still what their files would give. The answer is a bool for each."""

    dataset: str
    pass_count: int
    chunks: list[tuple[list[int], bytes]]
    """The keys and the `Done.basis` of each."""


class Inspect(NamedTuple):
    """Whether a dataset is still what the config and the disk say. The answer is `Inspected`."""

    dataset: str


class Call(NamedTuple):
    """The answer is `function(dataset, *arguments)`."""

    dataset: str
    function: Callable[..., object]
    arguments: tuple[object, ...]


class Done(NamedTuple):
    runs: list[PackedRun | Failure]
    used: int = 0
    """Bytes of the slab."""
    size: int = 0
    """Bytes that all of it takes, in the slab or not."""
    seconds: float = 0.0
    cpu: float = 0.0
    hits: int = 0
    misses: int = 0
    disk_hits: int = 0
    disk_read: int = 0
    cached: bool = False
    basis: bytes = b""
    """Stands for the versions of the files that the samples were made from."""
    profile: Profile | None = None
    state: bytes = b""
    """What another worker would need to go on from here."""
