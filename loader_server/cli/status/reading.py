"""Rates and shares, from two polls. These fields are what `status --json` prints."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from loader_protocol.report import DatasetReport, Profile, Report, TrainerReport
from loader_server.cli.status.poll import Poll


@dataclass(frozen=True)
class TrainerReading:
    name: str
    dataset: str
    epoch: int
    position: int
    images_per_second: float
    waiting: float
    """The share of its time spent waiting for batches."""
    reused: float
    """The share of its samples that were made for another request."""


@dataclass(frozen=True)
class ProfileReading:
    """Of a user's Dataset that ran between the polls."""

    dataset: str
    busy: float
    """The workers' seconds in it, per second."""
    sped_up: dict[str, float]
    """Calls per second that took a faster way."""
    time: dict[str, float]
    """The share of `busy` in each function or transform, the largest first."""


@dataclass(frozen=True)
class ServerReading:
    address: str
    host: str
    ready: bool
    uptime: float
    loaders: int
    """The number of workers."""
    restarts: int
    loader_use: float
    """The share of the workers' time spent on samples."""
    loader_cpu: float
    """The share of the workers' time spent computing."""
    made_per_second: float
    images_per_second: float
    cache_bytes: int
    cache_limit: int
    cache_hits: float | None
    """The share of images that came from the memory cache, or None if the server opened none."""
    disk_bytes: int
    disk_limit: int
    disk_hits: float | None
    tile_hits: float | None
    """Another name for `disk_hits`."""
    disk_bytes_per_second: float
    window_bytes: int
    window_limit: int
    datasets: list[DatasetReport]
    profiles: list[ProfileReading]


@dataclass(frozen=True)
class Reading:
    servers: list[ServerReading]
    trainers: list[TrainerReading]
    problems: list[str]


@dataclass(frozen=True)
class _Change:
    """How counters have moved. With nothing earlier, they started at 0."""

    earlier: Any
    later: Any
    seconds: float

    def rate(self, counter: str) -> float:
        get = attrgetter(counter)
        return float(max(0, get(self.later) - (get(self.earlier) if self.earlier else 0)) / self.seconds)


def read(before: Poll, after: Poll) -> Reading:
    servers, by_trainer = [], defaultdict(list)
    for address, report in after.reports.items():
        earlier = before.reports.get(address)
        if earlier and earlier.uptime >= report.uptime:  # It has restarted.
            earlier = None
        seconds = max(report.uptime - (earlier.uptime if earlier else 0), 1e-3)
        servers.append(_server(address, report, _Change(earlier, report, seconds)))
        known = {trainer.name: trainer for trainer in earlier.trainers} if earlier else {}
        for trainer in report.trainers:
            by_trainer[trainer.name].append(_Change(known.get(trainer.name), trainer, seconds))
    trainers = [_trainer(by_trainer[name]) for name in sorted(by_trainer)]
    return Reading(servers, trainers, [*after.silent.values(), *after.absent])


def _server(address: str, report: Report, change: _Change) -> ServerReading:
    workers, opened = len(report.loaders), change.rate("cache.hits") + change.rate("cache.misses")
    disk_hits = _share(change.rate("cache.disk_hits"), opened) if opened else None
    return ServerReading(
        address=address,
        host=report.host,
        ready=report.ready,
        uptime=report.uptime,
        loaders=workers,
        restarts=report.restarts,
        loader_use=_share(change.rate("busy"), workers),
        loader_cpu=_share(change.rate("cpu"), workers),
        made_per_second=change.rate("made"),
        images_per_second=change.rate("delivered"),
        cache_bytes=report.cache.used,
        cache_limit=report.cache.limit,
        cache_hits=_share(change.rate("cache.hits"), opened) if opened else None,
        disk_bytes=report.cache.disk_used,
        disk_limit=report.cache.disk_limit,
        disk_hits=disk_hits,
        tile_hits=disk_hits,
        disk_bytes_per_second=change.rate("cache.disk_read"),
        window_bytes=report.window_used,
        window_limit=report.window_limit,
        datasets=report.datasets,
        profiles=[each for name in report.profiles if (each := _profile(name, change)).busy],
    )


def _profile(dataset: str, change: _Change) -> ProfileReading:
    before = change.earlier.profiles.get(dataset, Profile()) if change.earlier else Profile()
    after = change.later.profiles[dataset]
    calls, seconds = (
        Counter(after.sped_up) - Counter(before.sped_up),
        Counter(after.seconds) - Counter(before.seconds),
    )
    return ProfileReading(
        dataset,
        seconds.total() / change.seconds,
        {name: count / change.seconds for name, count in calls.most_common()},
        {name: part / seconds.total() for name, part in seconds.most_common()},
    )


def _trainer(changes: list[_Change]) -> TrainerReading:
    """One trainer, as each of its servers sees it."""
    latest: TrainerReport = max((change.later for change in changes), key=attrgetter("epoch", "position"))
    delivered, shared = (sum(change.rate(name) for change in changes) for name in ("delivered", "shared"))
    waiting = _share(min(change.rate("waited") for change in changes), 1)
    place = (latest.name, latest.dataset, latest.epoch, latest.position)
    return TrainerReading(*place, delivered, waiting, _share(shared, delivered))


def _share(part: float, whole: float) -> float:
    return min(1.0, part / whole) if whole else 0.0
