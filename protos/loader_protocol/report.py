"""A server's counters. All are totals since it started, so a rate is the difference of two reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class TrainerReport:
    name: str
    dataset: str
    epoch: int
    position: int
    delivered: int
    shared: int
    waited: float
    held: int
    """Bytes of its allowance in use."""


@dataclass(frozen=True, slots=True)
class DatasetReport:
    name: str
    size: int
    bad: int


@dataclass(slots=True)
class CacheReport:
    used: int = 0
    limit: int = 0
    hits: int = 0
    misses: int = 0
    disk_hits: int = 0
    """Those of the misses that the disk had."""
    disk_read: int = 0
    disk_used: int = 0
    disk_limit: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    host: str
    uptime: float
    ready: bool
    addresses: list[str]
    members: list[str]
    loaders: list[int]
    """The workers' process ids."""
    restarts: int
    busy: float
    """Seconds that workers have spent on samples, waits for storage included."""
    cpu: float
    """The part of `busy` spent computing."""
    made: int
    delivered: int
    window_used: int
    window_limit: int
    cache: CacheReport
    datasets: list[DatasetReport]
    trainers: list[TrainerReport]
    absent: list[str] = field(default_factory=list)
    """Why each chosen node that is not among the members is not, by name."""
