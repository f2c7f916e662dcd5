"""Which server computes which sample, when there are several."""

from dataclasses import dataclass

import numpy as np

from loader_client.order import Indices
from loader_protocol.hashing import stream, uniform, word
from loader_protocol.messages import DatasetInfo

_LAG_SECONDS = 2.0
_LAG_FACTOR = 8
_BACKOFF_SECONDS = 4.0
_MAX_BACKOFF_SECONDS = 64.0


@dataclass(eq=False)
class Lane:
    """One connection that takes requests. A link that reconnects gets a new one."""

    address: str
    dataset: DatasetInfo
    weight: int


def owners(indices: Indices, weights: dict[str, int]) -> Indices:
    """For each index, the number of its server in `weights`, by weighted rendezvous hashing.

    An index keeps its server from epoch to epoch, so the servers' caches add up, and when a server comes
    or goes only its own share moves.
    """
    keys = np.array([word("server", address) for address in weights])
    scores = -np.log1p(-uniform(stream(keys[:, None], indices))) / np.array([*weights.values()])[:, None]
    chosen: Indices = scores.argmin(axis=0)
    return chosen


class LatencyTracker:
    """How fast each server answers, and which are left out for lagging badly."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._backoff_seconds: dict[str, float] = {}
        self._backoff_ends: dict[str, float] = {}

    def answered(self, address: str, seconds: float) -> None:
        self._seconds[address] = 0.8 * self._seconds.get(address, seconds) + 0.2 * seconds

    def usable(self, addresses: list[str], now: float) -> list[str]:
        return [a for a in addresses if self._backoff_ends.get(a, 0) <= now] or addresses

    def lags(self, waited: float, others: list[str]) -> bool:
        known = [self._seconds[other] for other in others if other in self._seconds]
        return bool(known) and waited > max(_LAG_SECONDS, _LAG_FACTOR * min(known))

    def back_off(self, address: str, now: float) -> None:
        """Leave a server out for a while, and for longer if it has only just come back."""
        seconds = _BACKOFF_SECONDS
        if address in self._backoff_ends and now < self._backoff_ends[address] + _MAX_BACKOFF_SECONDS:
            seconds = min(2 * self._backoff_seconds[address], _MAX_BACKOFF_SECONDS)
        self._backoff_seconds[address], self._backoff_ends[address] = seconds, now + seconds
