"""What turns keys into samples, for everything but images that the server decodes itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_server.pipeline.attempts import Attempts
from loader_server.pipeline.flatten import Flat, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.leaves import Stacked
from loader_server.pool.orders import Failure
from loader_server.sources.base import SampleSource

Made = Iterable[Flat | Failure] | Stacked


class Maker(ABC):
    @abstractmethod
    def make(self, keys: Keys, cached: bool = True) -> Made:
        """The samples. They may be views of the memory cache, unless `cached` is false."""

    def holds(self, keys: Keys) -> bool:
        """Whether the memory cache has all these samples."""
        return False


@dataclass
class SampleMaker(Maker):
    source: SampleSource
    attempt: Attempts

    def make(self, keys: Keys, cached: bool = True) -> Made:
        pairs = zip(keys.indices.tolist(), keys.seeds().tolist(), strict=True)
        return (self.attempt(self._one, index, seed, keys.epoch) for index, seed in pairs)

    def _one(self, index: int, seed: int, epoch: int) -> Flat:
        flat = flatten(self.source.get(index, seed, epoch))
        # A Dataset may reuse a buffer, and the packer writes only the first array before the next is made.
        flat.arrays[1:] = [part.copy() if isinstance(part, np.ndarray) else part for part in flat.arrays[1:]]
        return flat


@dataclass
class FieldMaker(Maker):
    """Labels, paths and the like travel as samples do."""

    get: Callable[[int], Any]

    def make(self, keys: Keys, cached: bool = True) -> Made:
        return [flatten(self.get(index)) for index in keys.indices.tolist()]
