"""What the front and its own child processes say to each other. No peer's bytes ever get here."""

from dataclasses import dataclass, field
from typing import NamedTuple

from loader_protocol.messages import DatasetInfo
from loader_protocol.samples import Plain

INDEX_BITS = 31
"""A key is `position << INDEX_BITS | index`."""
INDEX_MASK = (1 << INDEX_BITS) - 1


@dataclass(frozen=True)
class Offer:
    """What the front must know of a dataset."""

    info: DatasetInfo
    min_chunk: int = 1
    watched: dict[str, str] = field(default_factory=dict)
    """The version of each file that it was built from."""


class Built(NamedTuple):
    offers: dict[str, Offer]


class BuildFailed(NamedTuple):
    message: str


class CacheUse(NamedTuple):
    used: int
    limit: int


class Started(NamedTuple):
    pid: int


class Task(NamedTuple):
    dataset: str
    field: str
    seed: int
    epoch: int
    keys: list[int]
    visit: int
    slab: slice
    verdict: str
    """If set, the one sample is not tried again: the loader only reports it by name, for this reason."""


class Failure(NamedTuple):
    """Stands in for a sample that cannot be made."""

    message: str
    replaceable: bool
    """The sample itself is bad, so that `on_error: replace` applies."""


class PackedRun(NamedTuple):
    samples: int
    layout: bytes
    arrays: list[slice | bytearray]
    """Where each lies in the slab, or the bytes themselves if the slab was too small."""
    values: list[list[Plain]]


class Done(NamedTuple):
    runs: list[PackedRun | Failure]
    used: int = 0
    """Bytes of the slab."""
    size: int = 0
    """Bytes that a slab for all of it would have needed."""
    seconds: float = 0.0
    cpu: float = 0.0
    hits: int = 0
    misses: int = 0
    tile_hits: int = 0
    cached: bool = False
