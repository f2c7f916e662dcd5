"""What becomes of an exception while a sample is made: another try, a bad sample, or an error."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from loader_server.errors import BadSample, ServerError
from loader_server.pipeline.results import Failure
from loader_server.sources.storage.transient import is_transient
from loader_server.sources.storage.urls import redact

T = TypeVar("T")

_LASTING_SECONDS = 0.5
"""A file that is newly missing or has just changed gets a moment: it may be in the middle of being replaced."""
_FIRST_PAUSE = 0.02
_MAX_MESSAGE = 8000


@dataclass(frozen=True)
class Retries:
    dataset: str
    name: Callable[[int], str]
    patience: float
    """Seconds for which a read error that may pass is retried."""
    known_bad: frozenset[int] = frozenset()
    is_being_written: Callable[[int], bool] = field(default=lambda index: False)

    def knowing(self, known_bad: frozenset[int], is_being_written: Callable[[int], bool]) -> "Retries":
        return Retries(self.dataset, self.name, self.patience, known_bad, is_being_written)

    def __call__(self, make: Callable[..., T], index: int, *arguments: object) -> T | Failure:
        """`make(index, *arguments)`, or why that failed."""
        waited, pause = 0.0, _FIRST_PAUSE
        while True:
            try:
                return make(index, *arguments)
            except (Exception, SystemExit) as error:
                if waited >= self._patience_with(index, error):
                    return self._explain(index, error, waited)
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, self.patience / 8)

    def _patience_with(self, index: int, error: BaseException) -> float:
        if is_transient(error):
            return self.patience
        newly_missing = isinstance(error, FileNotFoundError) and index not in self.known_bad
        return _LASTING_SECONDS if newly_missing or self.is_being_written(index) else 0

    def _explain(self, index: int, error: BaseException, waited: float) -> Failure:
        passing = is_transient(error)
        if isinstance(error, BadSample):
            what = f"{error}."
        elif isinstance(error, ServerError):
            what = str(error)
        elif passing:
            what = f"could not be read for {waited:.0f} s ({error!r}). Check the storage, then resume."
        elif isinstance(error, OSError) and error.filename == self.name(index):
            what = f"cannot be read ({error.strerror})."
        else:
            trace = "".join(traceback.format_exception(error))[-_MAX_MESSAGE:]
            what = f"raised {type(error).__name__} in the worker (index {index}):\n{trace}"
        message = (
            redact(f"{self.dataset}: {self.name(index)} {what}").encode(errors="backslashreplace").decode()
        )
        return Failure(message, replaceable=not passing and not isinstance(error, ServerError))
