"""What turns keys into samples, for everything but images that the server decodes itself."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_server.pipeline.flatten import Flat, flatten
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.results import Failure
from loader_server.pipeline.retries import Retries
from loader_server.runtime.inputs.reads import Reads
from loader_server.runtime.inputs.records import is_being_written
from loader_server.sample.outputs import Stacked
from loader_server.sources.base import SampleSource

Made = Iterable[Flat | Failure] | Stacked


class Pipeline(ABC):
    @abstractmethod
    def make(self, keys: Keys, cached: bool = True) -> Made:
        """The samples. They may be views of the memory cache, unless `cached` is false."""

    def holds(self, keys: Keys) -> bool:
        """Whether the memory cache has all these samples."""
        return False

    def basis(self) -> bytes:
        """Stands for the versions of the files that the last `make` used, once its samples have been taken."""
        return b""

    def is_current(self, indices: NDArray[np.int64], pass_count: int, basis: bytes) -> bool:
        """Whether the files are still as `basis` says."""
        return True


@dataclass
class SamplePipeline(Pipeline):
    source: SampleSource
    attempt: Retries
    _reads: Reads = field(init=False)

    def make(self, keys: Keys, cached: bool = True) -> Iterator[Flat | Failure]:
        pairs = zip(keys.indices.tolist(), keys.seeds().tolist(), strict=True)
        self._reads = reads = Reads()
        attempt = self.attempt.knowing(keys.known_bad, lambda index: is_being_written(reads.latest))
        with reads.tracking():
            for index, seed in pairs:
                reads.latest = ""
                yield attempt(self._one, index, seed, keys.epoch)

    def basis(self) -> bytes:
        return pickle.dumps(self._reads)

    def is_current(self, indices: NDArray[np.int64], pass_count: int, basis: bytes) -> bool:
        return bool(basis and pickle.loads(basis).are_current())  # From a worker of this server.

    def _one(self, index: int, seed: int, epoch: int) -> Flat:
        flat = flatten(self.source.get(index, seed, epoch))
        # A Dataset may reuse a buffer, and the packer writes only the first array before the next is made.
        flat.arrays[1:] = [part.copy() if isinstance(part, np.ndarray) else part for part in flat.arrays[1:]]
        return flat


@dataclass
class FieldPipeline(Pipeline):
    """Labels, paths and the like travel as samples do."""

    get: Callable[[int], Any]

    def make(self, keys: Keys, cached: bool = True) -> Made:
        return [flatten(self.get(index)) for index in keys.indices.tolist()]
