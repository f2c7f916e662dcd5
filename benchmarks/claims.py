"""A claim is a figure of ours, alone or over the fastest of some other measurements."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.measurement import Measurement

# The median of a metric over a measurement's runs, or None if it was not taken.
Medians = Callable[[Measurement, str], float | None]


@dataclass(frozen=True)
class Claim:
    text: str
    ours: Measurement
    against: tuple[Measurement, ...]
    target: float | None
    metric: str = "rate"
    at_most: bool = False
    unit: str = "x"

    @property
    def needs(self) -> tuple[Measurement, ...]:
        return (self.ours, *self.against)

    def rival(self, medians: Medians) -> Measurement | None:
        """The fastest of `against` that was measured."""
        rates = {other: rate for other in self.against if (rate := medians(other, self.metric))}
        return max(rates, key=rates.__getitem__, default=None)

    def value(self, medians: Medians) -> float | None:
        figure = medians(self.ours, self.metric)
        if figure is None or not self.against:
            return figure
        rival = self.rival(medians)
        base = medians(rival, self.metric) if rival else None
        return figure / base if base else None

    def met_by(self, value: float) -> bool | None:
        if self.target is None:
            return None
        return value <= self.target if self.at_most else value >= self.target


@dataclass(frozen=True)
class DelayClaim(Claim):
    """How much longer ours waits than the other."""

    metric: str = "epoch_wait_ms"
    at_most: bool = True
    unit: str = " ms"

    def value(self, medians: Medians) -> float | None:
        ours, theirs = (medians(measurement, self.metric) for measurement in self.needs)
        return None if ours is None or theirs is None else ours - theirs


@dataclass(frozen=True)
class SlowTrainerClaim(Claim):
    """The share of their speed that the others keep, plus the share that the slow one may take.

    One trainer `alone` uses the whole machine, so the slow one's own samples are worth its
    rate over that one's. The sum is at least 1 when it costs the others no more than that.
    """

    alone: Measurement = field(kw_only=True)

    @property
    def needs(self) -> tuple[Measurement, ...]:
        return (*super().needs, self.alone)

    def value(self, medians: Medians) -> float | None:
        kept = super().value(medians)
        slow, alone = medians(self.ours, "fifth_rate"), medians(self.alone, "rate")
        return None if kept is None or slow is None or not alone else kept + slow / alone


def limit(text: str, ours: Measurement, metric: str, most: float | None, unit: str) -> Claim:
    """A figure of ours alone that must stay under `most`."""
    return Claim(text, ours, (), most, metric, at_most=True, unit=unit)
