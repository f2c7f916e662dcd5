"""Which sample stands at which position of an epoch. Batch size and world size play no part."""

import functools
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from loader_client.errors import LoaderError
from loader_client.samplers import find_share, scratch_copy, seeded
from loader_protocol.hashing import stream, word

Indices = NDArray[np.int64]


@dataclass(eq=False)
class EpochOrder:
    seed: int
    epoch: int
    indices: Indices

    def at(self, positions: NDArray[np.integer]) -> Indices:
        """Positions past the end wrap round."""
        return self.indices[positions % len(self.indices)]

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.indices.tobytes())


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
        self.shuffle = shuffle
        self.seed = seed
        self.subset = None if indices is None else as_indices(indices, "indices")
        self.sampler = sampler
        self.share = None if sampler is None else find_share(sampler)
        self._sampler_epoch: object = 0

    @property
    def random(self) -> bool:
        return self.shuffle or self.sampler is not None

    def population(self, size: int) -> int:
        """How many samples the order picks from, in a dataset of `size`."""
        return size if self.subset is None else len(self.subset)

    def length(self, size: int) -> int:
        return self.population(size) if self.sampler is None else len(self.sampler)

    def of_epoch(self, size: int, epoch: int, *, on_copy: bool = False) -> Indices:
        """With `on_copy`, a copy of the sampler is drawn from."""
        population = self.population(size)
        if self.sampler is not None:
            picks = _checked(self._draw(self.seed, epoch, on_copy), population, "The sampler")
        else:
            picks = permutation(population, self.seed, epoch) if self.shuffle else np.arange(population)
        return picks if self.subset is None else _checked(self.subset, size, "indices")[picks]

    def describe(self) -> str:
        """What a checkpoint must agree on, besides the seed."""
        kind = "sampled" if self.sampler is not None else "shuffled" if self.shuffle else "sequential"
        return kind if self.subset is None else f"{kind} over indices {checksum(self.subset)}"

    def describe_share(self, world_size: int) -> dict[str, int | str]:
        """What decides the draws of a sampler that shards itself, as far as that is the same on all ranks."""
        values: dict[str, int | str] = {"world_size": world_size}
        if self.share and isinstance(sampler := self.share.sampler, DistributedSampler) and sampler.shuffle:
            values["sampler_seed"] = int(sampler.seed)
        return values

    def follows_seed(self, epoch: int) -> bool:
        """Whether the sampler draws from generators that the seed decides."""
        return not np.array_equal(self._draw(self.seed, epoch, True), self._draw(self.seed + 1, epoch, True))

    def epoch_set_on_sampler(self) -> int | None:
        """The epoch that the loop has given to a sampler that shards itself, since the last call or draw."""
        epoch = getattr(self.share.sampler, "epoch", None) if self.share else None
        before, self._sampler_epoch = self._sampler_epoch, epoch
        return int(epoch) if isinstance(epoch, int | np.integer) and epoch != before and epoch >= 0 else None

    def _draw(self, seed: int, epoch: int, on_copy: bool) -> Indices:
        sampler = scratch_copy(self.sampler) if on_copy else self.sampler
        try:
            with seeded(sampler, int(word("sampler", seed, epoch)), epoch):
                return as_indices(sampler, "The sampler")
        finally:
            self.epoch_set_on_sampler()


def checksum(indices: Indices) -> str:
    return hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()[:16]


def _checked(indices: Indices, size: int, what: str) -> Indices:
    wrong = indices[(indices < 0) | (indices >= size)]
    if len(wrong):
        raise LoaderError(f"{what} holds {wrong[0]}, but the {size:,} samples are numbered 0 to {size - 1}.")
    return indices
