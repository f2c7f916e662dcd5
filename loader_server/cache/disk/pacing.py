"""Decides whether a worker reads an entry or decodes the image, so that the disk and the cores add up.

A worker waits for the disk only out of a credit, which is a share of the time that the disk has saved it. So a
slow or stalled disk costs almost nothing. This module does no I/O and reads no clock.
"""

from dataclasses import dataclass

_MOST_CREDIT = 0.05
_SHARE_AHEAD, _SHARE_ON_DEMAND = 0.15, 0.8
"""Of the time that a hit saves. A read that was not started ahead must be waited for in full."""
_LEAST_BUSY = 0.25
_SHARE_DECODING = 0.01
"""Decoding earns a little too, with which to find out that the disk has become faster."""
_REQUEST_BYTES = 32 << 10
"""A request costs about as much as this many more bytes."""
_FILE_WAIT = 0.0015
"""Past about one decode for each file, the dataset's own files are what the worker waits for."""


@dataclass(slots=True)
class _Rate:
    """A moving average of the seconds that a byte takes."""

    weight: float
    seconds: float = 0.0

    def learn(self, size: int, seconds: float) -> None:
        self.seconds += self.weight * (seconds / (size + _REQUEST_BYTES) - self.seconds)


class Pacer:
    def __init__(self) -> None:
        self.credit = _MOST_CREDIT
        """Seconds that the worker may wait."""
        self.reads, self.writes, self._files = _Rate(0.05), _Rate(0.5), _Rate(0.01)
        self._file_wait = 0.0
        self._computing = self._elapsed = 1e-9

    def should_read(self, size: int, seconds: float, queued: int, runway: float) -> bool:
        """A decode takes `seconds`. The bytes are wanted in `runway` seconds, and come after `queued` others."""
        if self._would_crowd(self.reads):
            return False
        if (queued + size + _REQUEST_BYTES) * self.reads.seconds <= runway + self.patience(seconds):
            return True
        self.reads.seconds *= 0.998
        self._earn(_SHARE_DECODING * seconds)
        return False

    def patience(self, seconds: float) -> float:
        """How long to wait. Part of the decode's time is lent, or a large image would never be read."""
        return max(0.0, self.credit + seconds / 2)

    def should_write(self) -> bool:
        return not self._would_crowd(self.writes)

    def settle(self, waited: float, saved: float, ahead: bool) -> None:
        """A wait loses only the time in which the worker would have had work and a core."""
        if ahead:
            self._earn(
                _SHARE_AHEAD * saved - waited * max(_LEAST_BUSY, (self._computing / self._elapsed) ** 2)
            )
        else:
            self._earn(_SHARE_ON_DEMAND * saved - waited)

    def note_work(self, computing: float, elapsed: float) -> None:
        """The CPU time and the clock's time between two waits."""
        self._computing = 0.9 * self._computing + min(computing, elapsed)
        self._elapsed = 0.9 * self._elapsed + elapsed + 1e-9

    def note_file(self, size: int, seconds: float) -> None:
        """A file of the dataset was read from the same disk."""
        self._files.learn(size, seconds)
        self._file_wait += self._files.weight * (seconds - self._file_wait)

    def _would_crowd(self, rate: _Rate) -> bool:
        """Pixels are several times larger than files, so on a saturated disk each one displaces several."""
        if self._file_wait < _FILE_WAIT or rate.seconds < self._files.seconds / 4:
            return False
        rate.seconds *= 0.9995
        return True

    def _earn(self, seconds: float) -> None:
        self.credit = min(_MOST_CREDIT, self.credit + seconds)
