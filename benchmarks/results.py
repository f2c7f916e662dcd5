"""The results file, a line of JSON for each run, and medians over it."""

import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.measurement import Measurement

Record = dict[str, Any]

_SETTING = ("machine", "data", "seconds", "code")
_FOLDERS = re.compile(r"(?<![\w.])(?:/[^/\s'\"]+)+/")


def append(path: Path, record: Record) -> None:
    """Results get published, so an error keeps only the last part of each path in it."""
    if record.get("error"):
        record = {**record, "error": _FOLDERS.sub("", record["error"])}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(record), file=file)


@dataclass(frozen=True)
class Results:
    """Runs are pooled if they share the machine, the data, their length and, for ours, the source code."""

    records: list[Record]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls([json.loads(line) for line in path.read_text().splitlines() if line.strip()])

    def attempts(self, measurement: Measurement, setting: Record | None = None) -> list[Record]:
        """Its runs in this setting, or in that of its latest run."""
        runs = [run for run in self.records if run["name"] == measurement.name]
        return [run for run in runs if all(run.get(k) == (setting or runs[-1]).get(k) for k in _SETTING)]

    def counted(self, measurement: Measurement, setting: Record | None = None) -> list[Record]:
        return [run for run in self.attempts(measurement, setting) if not run.get("error")]

    def interleaved(self, one: Measurement, other: Measurement) -> bool:
        """Whether any invocation ran both."""
        first, second = ({run["invocation"] for run in self.counted(m)} for m in (one, other))
        return bool(first & second)

    def values(self, measurement: Measurement, metric: str) -> list[float]:
        return [run[metric] for run in self.counted(measurement) if run.get(metric) is not None]

    def median(self, measurement: Measurement, metric: str) -> float | None:
        values = self.values(measurement, metric)
        return statistics.median(values) if values else None
