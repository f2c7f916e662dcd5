"""A DataLoader's counters, which outlast its passes and their servers."""

import time
from collections import Counter, defaultdict


class Totals:
    def __init__(self) -> None:
        self.passes = self.answers = 0
        self.first_asked = 0.0
        self.waited = 0.0
        self.counts = Counter({"batches": 0, "samples": 0, "cache_hits": 0, "cache_misses": 0})
        self.profile: defaultdict[str, float] = defaultdict(int)
        self.worker_seconds: dict[str, float] = {}
        """By function, on the latest server."""

    def stats(self) -> dict[str, float]:
        seconds = time.monotonic() - self.first_asked if self.first_asked else 0.0
        rate = self.counts["samples"] / seconds if seconds else 0.0
        return {
            **self.counts,
            "waited": self.waited,
            "seconds": seconds,
            "images_per_second": rate,
            **self.profile,
        }
