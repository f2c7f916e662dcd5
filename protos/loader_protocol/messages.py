"""Every message of the protocol. PROTOCOL.md says when each is sent."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from loader_protocol.report import Profile, Report
from loader_protocol.samples import Run

VERSION = 1

MAX_BATCH = 65_536
MAX_INDEX = 2**31
"""Positions, indices and epochs are below this."""
MAX_PENDING = 1024
"""Unanswered requests on one connection."""
MAX_REQUEST_BYTES = 16 * MAX_BATCH + 16_384
MAX_PARAMS = 32
MAX_BUCKETS = 256
"""A connection shares samples for so many sets of parameters at once."""
MAX_REPEATS = 64
BEAT_SECONDS = 1.0

ParamValue = int | float | list[int | float]
Params = dict[str, ParamValue]


@dataclass(frozen=True, slots=True)
class Hello:
    dataset: str | None = None
    trainer: str = ""
    """Names the trainer in reports, and is the same on all its connections."""
    returning: bool = False
    """The trainer is in mid-run, so an edit to the config file since then is no reason to turn it away."""
    secret: bytes = b""
    """Shows a DataLoader's server that this is the process that started it."""


@dataclass(frozen=True, slots=True)
class DatasetInfo:
    name: str
    size: int
    fingerprint: str
    """Which samples there are, in which order. It holds no absolute path or file time."""
    content: str
    """A spot check of what the samples hold."""
    recipe: str
    """The transforms and options."""
    libraries: str
    """The versions of whatever decides the pixels."""
    classes: list[str] = field(default_factory=list)
    category_ids: list[int] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    """What can be asked for besides samples, such as "targets" and "paths"."""
    random: bool = False
    """Whether a sample may depend on the seed and the epoch."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of some of the files that the user's code read to build it."""
    former_fingerprint: str = ""
    """What checkpoints of release 0.1.0 hold in place of `fingerprint`."""
    max_bad: float = 1.0
    params: Params = field(default_factory=dict)
    """The default of each parameter that a request may set."""


@dataclass(frozen=True, slots=True)
class Welcome:
    dataset: DatasetInfo | None
    """None from an address that only lists members."""
    loaders: int = 0
    """The number of workers."""
    lanes: int = 1
    """How many connections a trainer should open, so that as many I/O threads work for it."""
    members: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """A digest of the server's value of each ${VARIABLE} in the dataset's section."""
    warning: str = ""


@dataclass(frozen=True, slots=True)
class Fetch:
    """Makes a request's one key stand for a whole batch, which only a DataLoader and its workers understand."""

    worker: int
    """Each number is one process, which takes its requests in the order of their arrival."""
    argument: bytes
    samples: int = 1
    """What it counts as in reports."""


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    seed: int
    epoch: int
    positions: bytes
    """Little-endian int64, strictly rising."""
    indices: bytes
    """Little-endian int64, one for each position."""
    field: str = ""
    guess: bool = False
    """The request is a speculative prefetch."""
    waited: float = 0.0
    """Seconds that the trainer has spent waiting for batches so far."""
    order: int = 0
    """A checksum of the epoch's whole order."""
    fetch: Fetch | None = None
    params: Params = dataclasses.field(default_factory=dict)
    repeats: int = 1
    """Positions with the same quotient by this hold the same index."""
    stride: int = 1
    """With `repeats`, this connection asks for the positions that have one remainder by this."""


@dataclass(frozen=True, slots=True)
class Confirm:
    """This request is no longer speculative."""

    id: int


@dataclass(frozen=True, slots=True)
class Cancel:
    id: int


@dataclass(frozen=True, slots=True)
class Bye:
    pass


@dataclass(frozen=True, slots=True)
class Batch:
    id: int
    runs: list[Run]
    shared: int = 0
    """How many of the samples were computed for another request."""
    bad: bytes = b""
    """Little-endian int64: bad samples that trainers with this seed have met since the last such news."""
    profile: Profile | None = None
    """The dataset's totals on this server, now and then."""


RefusalCode = Literal["wait", "hello", "invalid", "dataset", "stale", "full", "sample"]


@dataclass(frozen=True, slots=True)
class Refusal:
    code: RefusalCode
    message: str
    id: int | None = None


@dataclass(frozen=True, slots=True)
class Beat:
    members: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Status:
    pass


FromClient = Hello | Request | Confirm | Cancel | Bye | Status
Message = FromClient | Welcome | Batch | Refusal | Beat | Report
