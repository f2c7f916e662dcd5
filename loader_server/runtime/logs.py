"""The server's log, on standard error."""

import logging
import time

from loader_protocol.text import printable

log = logging.getLogger("loader_server")
_FIRST_SECONDS = 1.0
_LONGEST_SECONDS = 15.0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("loader-server: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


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
