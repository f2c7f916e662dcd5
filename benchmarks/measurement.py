"""What one run is asked to do: a loader, a workload and settings."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from benchmarks.loaders import LOADERS
from benchmarks.workloads import WORKLOADS, Workload

_CACHES = {
    "none": "no cache",
    "default": "default settings",
    "disk": "prepared disk, memory: 0",
    "quarter": "prepared disk, a quarter in memory",
}
_PROCESS_BYTES = 700_000_000  # what a memory limit leaves for the processes and the window


@dataclass(frozen=True)
class Measurement:
    """Equal measurements are taken once a round, however many claims use them.

    Every run starts from nothing, so it gives the time of each first epoch that it completes as well as a
    steady rate.
    """

    loader: str
    workload: str
    cache: Literal["none", "default", "disk", "quarter"] = "none"
    source: Literal["tar", "manifest", "parquet"] | None = None
    trainers: int = 1
    own_seeds: bool = False
    fifth: Literal["stopped", "slow"] | None = None  # one more trainer, left out of the total
    epochs: int = 0  # complete at least this many
    steady: bool = True  # time a steady stretch; without one, the run is just its `epochs`
    apart: float = 0  # seconds between the trainers' starts
    cold: bool = False  # none of the data is in the page cache at the start
    throttle: int = 0  # MB/s that may be read from the disk
    persistent: bool = True  # the workers that run a Dataset are kept between epochs

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def ours(self) -> bool:
        return LOADERS[self.loader].package == "loader_server"

    @property
    def on_disk(self) -> bool:
        return self.cache in ("disk", "quarter")

    @property
    def data(self) -> str:
        """The data set that the loader reads, or converts."""
        return self.source or LOADERS[self.loader].data or self.work.data

    @property
    def filling_epochs(self) -> int:
        """Those that fill our memory cache or map FFCV's raw file, and so are not steady."""
        if self.cache in ("default", "quarter"):
            return 1 if self.work.shuffle else 2  # A first unshuffled pass adds nothing to the cache.
        return int(LOADERS[self.loader].converts == "ffcv-raw")

    @property
    def name(self) -> str:
        """Unique, and the key of this measurement in a results file."""
        epochs = f"{self.epochs} epoch{'s' * (self.epochs > 1)}"
        parts = [
            self.loader,
            self.workload,
            self.source and f"{self.source} source",
            self.ours and _CACHES[self.cache],
            self.cold and "page cache dropped",
            self.throttle and f"disk at {self.throttle} MB/s",
            not self.persistent and "not persistent",
            self.epochs and (f"{epochs} or more" if self.steady else epochs),
            self.trainers > 1 and f"{self.trainers} trainers",
            self.own_seeds and "a seed each",
            self.apart and f"{self.apart:g} s apart",
            self.fifth and f"one more {self.fifth}",
        ]
        return ", ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Job:
    """One run of a measurement."""

    measurement: Measurement
    root: Path  # holds one folder for each data set
    seconds: float
    cores: int
    pixel_bytes: int = 0  # of the usual data set, decoded

    @property
    def folder(self) -> Path:
        return self.root / self.measurement.data

    @property
    def prepared(self) -> Path:
        """Where the loader's `prepare` leaves its own form of the data."""
        return (
            self.root / f"{LOADERS[self.measurement.loader].converts or 'pixels'}-{self.measurement.workload}"
        )

    @property
    def memory_tier(self) -> int:
        return self.pixel_bytes // 4 if self.measurement.cache == "quarter" else 0

    @property
    def memory_limit(self) -> int:
        """For all of the run's processes and the page cache that they fill, or 0."""
        return self.memory_tier and self.memory_tier + _PROCESS_BYTES

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(Measurement(**fields.pop("measurement")), Path(fields.pop("root")), **fields)
