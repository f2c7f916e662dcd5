"""What the server learns from a pipeline. It imports no image library, since the server must not."""

from dataclasses import dataclass, field
from typing import NamedTuple

from loader_protocol.messages import DatasetInfo
from loader_protocol.samples import Plain
from loader_server.config.params import Param


@dataclass(frozen=True)
class DatasetSummary:
    """What the server must know of a dataset."""

    info: DatasetInfo
    min_chunk: int = 1
    has_state: bool = False
    """Whether making samples may change the worker, as a user's Dataset may."""
    persistent: bool = False
    """Whether such a worker may go on into the next epoch."""
    identity: str = ""
    """Trainers share samples if they have the same seed, and their datasets have the same identity."""
    secret: bytes = b""
    """If set, it serves only the trainer that knows this, and only requests with a `Fetch`."""
    params: dict[str, Param] = field(default_factory=dict)


class Inspected(NamedTuple):
    edit: str
    """Why a new trainer must not use it, if it must not."""
    warning: str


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
