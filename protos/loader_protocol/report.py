"""A server's counters. All are totals since it started, so a rate is the difference of two reports."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

DECODING, RESIZING, LOADER = "(decoding)", "(resizing)", "(loader-server)"
"""The names in a `Profile` that are not the user's."""
_DESCRIBED = 5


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
class Profile:
    """Of the user's own Dataset, by the names that the user knows."""

    sped_up: dict[str, int] = field(default_factory=dict)
    """Library calls that took a faster way."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The workers' time in each function or transform, less that in the others which it calls."""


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
    profiles: dict[str, Profile] = field(default_factory=dict)
    """For each dataset that has run the user's Dataset."""


def profile_stats(profiles: Iterable[Profile]) -> dict[str, float]:
    """Their sum as flat numbers, which is what loggers of metrics take. The costliest come first."""
    calls: Counter[str] = Counter()
    seconds: Counter[str] = Counter()
    for profile in profiles:
        calls.update({f"sped_up/{name}": count for name, count in profile.sped_up.items()})
        seconds.update({f"worker_seconds/{name}": time for name, time in profile.seconds.items()})
    return dict(calls.most_common() + seconds.most_common())


def describe_profile(sped_up: Mapping[str, float], seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    largest = [(name, part / total) for name, part in Counter(seconds).most_common(_DESCRIBED) if part]
    shares = ", ".join(f"{name} {share:.0%}" for name, share in largest if share >= 0.01)
    return f"Sped up {', '.join(sorted(sped_up)) or 'nothing'}. The time goes to {shares or 'nothing yet'}."
