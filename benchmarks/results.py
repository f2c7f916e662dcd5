"""The results file, a line of JSON for each run, and medians over it."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.measurement import Measurement

Record = dict[str, Any]


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(record), file=file)


@dataclass(frozen=True)
class Results:
    """Runs of different invocations are never pooled: the latest stands, or the `preferred`."""

    records: list[Record]
    preferred: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls([json.loads(line) for line in path.read_text().splitlines() if line.strip()])

    def invocation(self, measurement: Measurement) -> str | None:
        found = [r["invocation"] for r in self.records if r["name"] == measurement.name]
        return self.preferred if self.preferred in found else max(found, default=None)

    def beside(self, measurement: Measurement) -> "Results":
        """The same results, preferring the runs that were interleaved with this one's."""
        return Results(self.records, self.invocation(measurement))

    def attempts(self, measurement: Measurement) -> list[Record]:
        key = (measurement.name, self.invocation(measurement))
        return [r for r in self.records if (r["name"], r["invocation"]) == key]

    def values(self, measurement: Measurement, metric: str) -> list[float]:
        """A metric over the runs that count."""
        runs = (run for run in self.attempts(measurement) if not run.get("error"))
        return [run[metric] for run in runs if run.get(metric) is not None]

    def median(self, measurement: Measurement, metric: str) -> float | None:
        values = self.values(measurement, metric)
        return statistics.median(values) if values else None
