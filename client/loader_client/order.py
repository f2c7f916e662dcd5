"""Which sample stands at which position of an epoch. Batch size and world size play no part."""

import contextlib
import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loader_client.errors import LoaderError
from loader_protocol.hashing import stream, word

Indices = NDArray[np.int64]


def permutation(size: int, seed: int, epoch: int) -> Indices:
    # The words never tie, so the result does not depend on how NumPy sorts.
    return np.argsort(stream(word("order", seed, epoch), np.arange(size)))


def as_indices(values: Iterable[Any], what: str) -> Indices:
    if isinstance(values, torch.Tensor):
        values = values.cpu().numpy()
    array = np.array(values if isinstance(values, np.ndarray) else list(values))
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise ValueError(
            f"{what} must give one or more whole numbers, not {array.dtype} of shape {array.shape}."
        )
    return array.astype(np.int64)


class Order:
    def __init__(self, shuffle: bool, seed: int, indices: Iterable[int] | None, sampler: Any) -> None:
        if shuffle and sampler is not None:
            raise ValueError("Give shuffle=True or a sampler, not both: the sampler decides the order.")
        if (replicas := getattr(sampler, "num_replicas", 1)) > 1:
            raise ValueError(
                f"This sampler shards itself (num_replicas={replicas}), and RemoteDataset shards too, so "
                "each rank would see a part of a part. Use shuffle=True, or a sampler for the whole epoch."
            )
        self.shuffle = shuffle
        self.seed = seed
        self.subset = None if indices is None else as_indices(indices, "indices")
        self.sampler = sampler

    @property
    def random(self) -> bool:
        return self.shuffle or self.sampler is not None

    def population(self, size: int) -> int:
        """How many samples the order picks from, in a dataset of `size`."""
        return size if self.subset is None else len(self.subset)

    def length(self, size: int) -> int:
        return self.population(size) if self.sampler is None else len(self.sampler)

    def of_epoch(self, size: int, epoch: int) -> Indices:
        population = self.population(size)
        if self.sampler is not None:
            picks = _checked(self._draw(epoch), population, "The sampler")
        else:
            picks = permutation(population, self.seed, epoch) if self.shuffle else np.arange(population)
        return picks if self.subset is None else _checked(self.subset, size, "indices")[picks]

    def describe(self) -> str:
        """What a checkpoint must agree on, besides the seed."""
        kind = "sampled" if self.sampler is not None else "shuffled" if self.shuffle else "sequential"
        return kind if self.subset is None else f"{kind} over indices {checksum(self.subset)}"

    def _draw(self, epoch: int) -> Indices:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        with _seeded(int(word("sampler", self.seed, epoch)), getattr(self.sampler, "generator", None)):
            return as_indices(self.sampler, "The sampler")


def checksum(indices: Indices) -> str:
    return hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()[:16]


def _checked(indices: Indices, size: int, what: str) -> Indices:
    wrong = indices[(indices < 0) | (indices >= size)]
    if len(wrong):
        raise LoaderError(f"{what} holds {wrong[0]}, but the {size:,} samples are numbered 0 to {size - 1}.")
    return indices


@contextlib.contextmanager
def _seeded(seed: int, own: object) -> Iterator[None]:
    """Seed every generator that a sampler may draw from, and put them all back afterwards."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in (torch.default_generator, own):
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        yield
