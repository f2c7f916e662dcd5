"""Says how far a slow index has come."""

import time

from loader_server.runtime.logs import log

_FIRST_SECONDS = 1.0
_LONGEST_SECONDS = 15.0


class Progress:
    """A quick index says nothing. A slow one logs a line, and then ever more rarely."""

    def __init__(self, what: str, unit: str, total: int = 0) -> None:
        self._what, self._unit = what, f"of {total:,} {unit}" if total else unit
        self._done, self._pause, self._last = 0, _FIRST_SECONDS, time.monotonic()

    def add(self, count: int = 1) -> None:
        self._done += count
        if (now := time.monotonic()) - self._last >= self._pause:
            log.info("Indexing %s: %s %s so far.", self._what, f"{self._done:,}", self._unit)
            self._last, self._pause = now, min(2 * self._pause, _LONGEST_SECONDS)
