"""What one run is asked to do: a loader, a workload and settings."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from benchmarks.loaders import LOADERS
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Measurement:
    """Equal measurements are taken once a round, however many claims use them."""

    loader: str
    workload: str
    cache: Literal["none", "tiles", "default"] = "none"
    source: Literal["tar", "manifest", "parquet", "python"] | None = None
    trainers: int = 1
    own_seeds: bool = False
    fifth: Literal["stopped", "slow"] | None = None  # one more trainer, left out of the total
    epochs: int = 0  # time this many epochs from a cold start, in place of a steady stretch
    apart: float = 0  # seconds between the trainers' starts

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def data(self) -> str:
        """The data set that the loader reads."""
        if self.source in (None, "python"):
            return LOADERS[self.loader].data or self.work.data
        return str(self.source)

    @property
    def untimed_epochs(self) -> int:
        """Epochs that only fill our memory cache, or map FFCV's raw file."""
        return int((self.cache == "default" or self.loader == "ffcv-raw") and not self.epochs)

    @property
    def name(self) -> str:
        """Unique, and the key of this measurement in a results file."""
        cache = {"none": "no cache", "tiles": "tile store", "default": "default settings"}
        parts = [
            self.loader,
            self.workload,
            self.source and f"{self.source} source",
            self.loader == "ours" and cache[self.cache],
            self.untimed_epochs and "later epochs",
            self.epochs and ("first epoch" if self.epochs == 1 else f"first {self.epochs} epochs"),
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

    @property
    def folder(self) -> Path:
        return self.root / self.measurement.data

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(Measurement(**fields.pop("measurement")), Path(fields.pop("root")), **fields)
