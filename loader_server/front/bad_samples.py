"""Which samples have failed, and whether they may be replaced."""

import math
from collections import defaultdict

from loader_server.config.model import Config
from loader_server.logs import log
from loader_server.pool.orders import Failure


class BadSamples:
    def __init__(self, config: Config) -> None:
        self._datasets = config.settings.datasets
        self._indices: defaultdict[str, set[int]] = defaultdict(set)

    def count(self, dataset: str) -> int:
        return len(self._indices[dataset])

    def mended(self, dataset: str, indices: list[int]) -> None:
        self._indices[dataset].difference_update(indices)

    def judge(self, dataset: str, size: int, index: int, failure: Failure) -> str:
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
        if len(known) > math.ceil(options.max_bad * size):
            return (
                f"{message}That makes {len(known):,} bad samples of {size:,}, more than max_bad "
                f"({options.max_bad:g}) allows. `loader-server check` lists them."
            )
        return ""
