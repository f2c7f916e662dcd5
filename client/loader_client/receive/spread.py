"""Which server makes which sample, when there are several."""

from dataclasses import dataclass, field

import numpy as np

from loader_client.order import Indices
from loader_protocol.hashing import stream, uniform, word

_LAG_SECONDS = 2.0
_LAG_FACTOR = 8
_BENCH_SECONDS = 4.0
_MAX_BENCH_SECONDS = 64.0


def owners(indices: Indices, weights: dict[str, int]) -> Indices:
    """For each index, the number of its server in `weights`, by weighted rendezvous hashing.

    An index keeps its server from epoch to epoch, so the servers' caches add up, and when a server comes
    or goes only its own share moves.
    """
    keys = np.array([word("server", address) for address in weights])
    scores = -np.log1p(-uniform(stream(keys[:, None], indices))) / np.array([*weights.values()])[:, None]
    chosen: Indices = scores.argmin(axis=0)
    return chosen


@dataclass
class LatencyTracker:
    """How fast each server answers, and which are benched for lagging badly."""

    _seconds: dict[str, float] = field(default_factory=dict)
    _benched: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Until when, and for how long that was."""

    def answered(self, address: str, seconds: float) -> None:
        self._seconds[address] = 0.8 * self._seconds.get(address, seconds) + 0.2 * seconds

    def usable(self, addresses: list[str], now: float) -> list[str]:
        return [a for a in addresses if self._benched.get(a, (0, 0))[0] <= now] or addresses

    def lags(self, address: str, waited: float, others: list[str]) -> bool:
        known = [self._seconds[other] for other in others if other in self._seconds]
        return bool(known) and waited > max(_LAG_SECONDS, _LAG_FACTOR * min(known))

    def bench(self, address: str, now: float) -> None:
        """Leave a server out for a while, and for longer if it has only just come back."""
        until, last = self._benched.get(address, (0.0, 0.0))
        again = last and now < until + _MAX_BENCH_SECONDS
        seconds = min(2 * last, _MAX_BENCH_SECONDS) if again else _BENCH_SECONDS
        self._benched[address] = (now + seconds, seconds)
