"""The scheduler's state. Others may read it, but only the scheduler and its window write it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from loader_protocol.messages import Fetch
from loader_protocol.samples import Run
from loader_server.pipeline.results import DatasetSummary
from loader_server.workers.messages import INDEX_BITS

_ENOUGH_CHUNKS = 8


@dataclass(eq=False)
class Cost:
    """What a sample of one dataset has lately cost. Nothing is known until the first is made."""

    seconds: float = 0.0
    size: int = 0
    ragged: bool = False
    chunks: int = 0
    decodes: bool = True
    """Whether the last chunk had an image that no cache held."""

    @property
    def certain_size(self) -> int:
        """The size of every sample if they have proved to be alike, and else 0."""
        return self.size if self.chunks >= _ENOUGH_CHUNKS and not self.ragged else 0

    def learn(self, seconds: float, size: int | None) -> None:
        """`size` is None if every sample failed."""
        if size is not None:
            self.chunks += 1
            self.ragged |= bool(self.size) and abs(size - self.size) > self.size // 16 + 256
            self.size = max(size, self.size - self.size // 8) if self.ragged else size
        # Quick to rise, so that a chunk sized for the cache is not cut for files that must be decoded.
        self.seconds = max(seconds, 0.7 * self.seconds + 0.3 * seconds, 1e-9)


@dataclass(eq=False)
class Group:
    """The trainers that share samples: those with the same seed, parameters and identity of dataset."""

    summary: DatasetSummary
    field_name: str
    seed: int
    params: str
    cost: Cost
    members: set["Client"] = field(default_factory=set)
    tables: dict[int, dict[int, "Chunk"]] = field(default_factory=dict)
    """For each epoch, the chunk that holds each key, finished or not."""
    faults: dict[tuple[int, int], tuple[int, str]] = field(default_factory=dict)
    """How often a worker was lost on an epoch's key, and how it was lost last."""

    def offset(self, epoch: int, key: int) -> int:
        """How many samples come before this key in the whole run."""
        return epoch * self.summary.info.size + (key >> INDEX_BITS)


@dataclass(eq=False)
class Chunk:
    """Samples that one worker computes in one go, and that stay or leave the window together."""

    group: Group
    epoch: int
    keys: list[int]
    size: int
    """In bytes: an estimate until it is finished."""
    owner: int
    """The `pass_count` of the request that it was made for. No two passes, of any clients, have the same."""
    payer: "Client"
    paid: float
    """The worker seconds that its payer has been charged so far."""
    pass_count: int
    """It shows every change to its files from before this value of the scheduler's pass counter."""
    order: int = 0
    fetch: Fetch | None = None
    basis: bytes = b""
    """Stands for the versions of those files."""
    outdated: bool = False
    verifying: bool = False
    runs: list[Run] | None = None
    starts: list[int] = field(default_factory=list)
    """The row at which each run starts."""
    errors: dict[int, str] = field(default_factory=dict)
    """By row. Such a sample fails the requests that hold it."""
    cached: bool = False
    """Whether the memory cache holds what its samples are made from."""
    pins: int = 0
    waiters: list["Job"] = field(default_factory=list)
    """The jobs that wait for it to be made, or to be checked against its files."""


class Span(NamedTuple):
    chunk: Chunk
    start: int
    stop: int


@dataclass(eq=False)
class Job:
    """A request that has not been answered."""

    client: "Client"
    id: int
    group: Group
    epoch: int
    keys: list[int]
    speculative: bool
    order: int
    pass_count: int
    """Its samples must show every change to their files from before this value of the scheduler's pass counter."""
    fetch: Fetch | None = None
    repeats: int = 1
    spans: list[Span] = field(default_factory=list)
    """Where its first `planned` keys lie."""
    chunks: dict[Chunk, None] = field(default_factory=dict)
    """The chunks of those spans. It pins each, and pays for each in full."""
    planned: int = 0
    unfinished: int = 0
    size: int = 0

    def charge(self, size: int) -> None:
        self.size += size
        self.client.held += size


@dataclass(eq=False)
class Client:
    """One connection of a trainer."""

    trainer: str
    dataset: str
    summary: DatasetSummary
    allowance: int
    groups: dict[Group, None] = field(default_factory=dict)
    """Those that it is a member of, the latest last. With buckets, its batches have several sets of parameters."""
    share: tuple[int, int] = (0, 1)
    """It asks for the positions that leave the first number when divided by the second."""
    jobs: dict[int, Job] = field(default_factory=dict)
    unplanned: list[Job] = field(default_factory=list)
    depth: int = 0
    """The most requests that it has had open at once."""
    unsent: int = 0
    """Replies that have not yet left the process."""
    held: int = 0
    """Bytes pinned by its jobs and unsent replies: the credit that it has used."""
    cursor: int = 0
    """The `Group.offset` of the first sample that it still needs."""
    pass_count: int = 0
    """The scheduler's pass counter when this client last started an epoch."""
    latest: tuple[int, int, bool] = (-1, 0, False)
    """The epoch and first key of its last request, and whether that was speculative."""
    unreported_bad: set[int] = field(default_factory=set)
    """Bad samples of its group that it has not been told of."""
    spent: float = 0.0
    """Worker seconds, on the scheduler's clock."""
    delivered: int = 0
    shared: int = 0
    waited: float = 0.0
