"""Which samples have failed, and whether they may be replaced. The trainer counts them against `max_bad`."""

from collections import defaultdict

from loader_server.config.model import Config
from loader_server.pipeline.results import Failure
from loader_server.runtime.logs import log
from loader_server.workers.messages import INDEX_MASK


class BadSamples:
    def __init__(self, config: Config) -> None:
        self._datasets = config.settings.datasets
        self._indices: defaultdict[str, set[int]] = defaultdict(set)

    def count(self, dataset: str) -> int:
        return len(self._indices[dataset])

    def among(self, dataset: str, keys: list[int]) -> frozenset[int]:
        known = self._indices[dataset]
        return frozenset(index for key in (keys if known else ()) if (index := key & INDEX_MASK) in known)

    def mended(self, dataset: str, keys: list[int]) -> None:
        self._indices[dataset] -= self.among(dataset, keys)

    def judge(self, dataset: str, index: int, failure: Failure) -> str:
        """The error that the trainer must raise, or nothing if it should take another sample."""
        options, known = self._datasets[dataset], self._indices[dataset]
        if index not in known:
            log.warning("%s", failure.message)
        if not failure.replaceable:
            return failure.message
        known.add(index)
        message = failure.message if failure.message.endswith("\n") else f"{failure.message} "
        if options.on_error == "raise":
            return f"{message}Fix or remove it, or set on_error: replace."
        return ""
