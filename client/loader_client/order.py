"""Which sample stands at which position of an epoch. Batch size and world size play no part."""

import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from loader_client.errors import LoaderError
from loader_client.samplers import find_share, seeded
from loader_client.snapshot import Snapshot
from loader_protocol.hashing import stream, word
from loader_protocol.messages import MAX_BATCH

Indices = NDArray[np.int64]

_LONGEST_DRAW = 1_000_000, 10
"""A sampler without a length is taken to be endless past so many indices, and so many for each sample."""


@dataclass(eq=False)
class EpochOrder:
    seed: int
    epoch: int
    indices: Indices
    repeats: int = 1
    bounds: Indices | None = None
    """For a batch sampler: the position at which each batch starts, and that at which the last one ends."""

    @property
    def length(self) -> int:
        """In what is dealt among the ranks: samples, or a batch sampler's batches."""
        return len(self.indices) if self.bounds is None else len(self.bounds) - 1

    @functools.cached_property
    def draw(self) -> str:
        """Stands for all that a sampler has decided."""
        return checksum(self.indices if self.bounds is None else np.concatenate([self.indices, self.bounds]))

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
    def __init__(
        self,
        shuffle: bool,
        seed: int,
        indices: Iterable[int] | None,
        sampler: Any,
        *,
        batches: bool = False,
        repeats: int = 1,
    ) -> None:
        """With `batches`, the sampler gives lists of indices."""
        if shuffle and sampler is not None:
            raise ValueError("Give shuffle=True or a sampler, not both: the sampler decides the order.")
        self.shuffle, self.seed, self.sampler, self.batches, self.repeats = (
            shuffle,
            seed,
            sampler,
            batches,
            repeats,
        )
        self.subset = None if indices is None else as_indices(indices, "indices")
        self.share = None if sampler is None else find_share(sampler)
        if isinstance(sampler, Iterator) and type(sampler).__module__ in ("builtins", "itertools"):
            raise TypeError(
                f"A {type(sampler).__name__} is used up after one epoch. Pass a list, or an object with __iter__."
            )
        if repeats > 1 and not self.random:
            raise ValueError("repeats needs shuffle=True or a sampler, or most samples would never come.")
        self.latest: EpochOrder | None = None
        self._sampler_epoch: object = 0
        self._unshuffles: bool | None = None
        """Whether the sampler's lists are put back in order after a draw. None until it has shuffled one."""

    @property
    def random(self) -> bool:
        return self.shuffle or self.sampler is not None

    def population(self, size: int) -> int:
        """How many samples the order picks from, in a dataset of `size`."""
        return size if self.subset is None else len(self.subset)

    def length(self, size: int) -> int | None:
        """The samples in an epoch, or None if only a draw can tell."""
        if self.sampler is None:
            return self.population(size)
        return None if self.batches else _length(self.sampler)

    def chosen(self, picks: Indices, size: int) -> Indices:
        """The indices in the whole dataset of these samples of the population."""
        return picks if self.subset is None else _checked(self.subset, size, "indices")[picks]

    def of_epoch(self, size: int, epoch: int, *, peek: bool = False) -> EpochOrder:
        """A peek leaves the sampler as it was."""
        population, bounds = self.population(size), None
        if self.sampler is not None:
            picks, bounds = self._draw(population, epoch, peek)
            _checked(picks, population, "The sampler")
        else:
            picks = permutation(population, self.seed, epoch) if self.shuffle else np.arange(population)
        if self.repeats > 1:
            picks = picks[np.arange(len(picks)) // self.repeats]
        self.latest = EpochOrder(self.seed, epoch, self.chosen(picks, size), self.repeats, bounds)
        return self.latest

    def describe(self) -> str:
        """What a checkpoint must agree on, besides the seed."""
        kind = "sampled" if self.sampler is not None else "shuffled" if self.shuffle else "sequential"
        kind += " in batches" if self.batches else ""
        return kind if self.subset is None else f"{kind} over indices {checksum(self.subset)}"

    def describe_share(self, world_size: int) -> dict[str, object]:
        """What decides the draws of a sampler that shards itself, as far as that is the same on all ranks."""
        values: dict[str, object] = {"world_size": world_size}
        if self.share and isinstance(sampler := self.share.sampler, DistributedSampler) and sampler.shuffle:
            values["sampler_seed"] = int(sampler.seed)
        return values

    def follows_seed(self, size: int, epoch: int) -> bool:
        """Whether the sampler draws from generators that the seed decides."""
        ours, other = (
            self._try(self.population(size), seed, epoch)[0] for seed in (self.seed, self.seed + 1)
        )
        return not np.array_equal(ours, other)

    def epoch_set_on_sampler(self) -> int | None:
        """The epoch that the loop has given to a sampler that shards itself, since the last call or draw."""
        epoch = getattr(self.share.sampler, "epoch", None) if self.share else None
        before, self._sampler_epoch = self._sampler_epoch, epoch
        return int(epoch) if isinstance(epoch, int | np.integer) and epoch != before and epoch >= 0 else None

    def _draw(self, population: int, epoch: int, peek: bool) -> tuple[Indices, Indices | None]:
        """A sampler that shuffles its own lists would give each epoch an order that depends on all before it.

        So their order is put back, unless the sampler has a memory that needs it, or would then always draw alike.
        """
        if peek:
            return self._try(population, self.seed, epoch)
        before = Snapshot(self.sampler)
        drawn = self._run(population, self.seed, epoch)
        if self._unshuffles is None and before.is_shuffled():
            after = Snapshot(self.sampler)
            before.unshuffle()
            same, other = (self._try(population, seed, epoch)[0] for seed in (self.seed, self.seed + 1))
            self._unshuffles = np.array_equal(same, drawn[0]) and not np.array_equal(other, same)
            after.restore()
        if self._unshuffles:
            before.unshuffle()
        return drawn

    def _try(self, population: int, seed: int, epoch: int) -> tuple[Indices, Indices | None]:
        before, sampler_epoch = Snapshot(self.sampler), self._sampler_epoch
        try:
            return self._run(population, seed, epoch)
        finally:
            before.restore()
            self._sampler_epoch = sampler_epoch

    def _run(self, population: int, seed: int, epoch: int) -> tuple[Indices, Indices | None]:
        most = max(_LONGEST_DRAW[0], _LONGEST_DRAW[1] * population)
        try:
            with seeded(self.sampler, int(word("sampler", seed, epoch)), epoch, self.batches):
                if self.batches:
                    return _read_batches(self.sampler, most)
                if _length(self.sampler) is not None:
                    return as_indices(self.sampler, "The sampler"), None
                picks = as_indices(itertools.islice(self.sampler, most + 1), "The sampler")
                _refuse_endless(len(picks), most)
                return picks, None
        finally:
            self.epoch_set_on_sampler()


def _length(sampler: object) -> int | None:
    """torch's BatchSampler has a `__len__` that raises if its sampler has none."""
    try:
        return len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _read_batches(sampler: Iterable[Any], most: int) -> tuple[Indices, Indices]:
    picks: list[Any] = []
    bounds, length = [0], _length(sampler) or 0
    for batch in sampler:
        batch = batch.tolist() if isinstance(batch, np.ndarray | np.generic | torch.Tensor) else batch
        if not isinstance(batch, Iterable):
            raise ValueError(
                f"batch_sampler must give lists of indices, not {batch!r:.50}. Pass it as sampler=."
            )
        picks += batch
        if not 0 < (size := len(picks) - bounds[-1]) <= MAX_BATCH:
            raise ValueError(
                f"batch_sampler gave a batch of {size:,} samples. It may hold 1 to {MAX_BATCH:,}."
            )
        bounds.append(len(picks))
        if len(bounds) > length + 1:
            _refuse_endless(len(picks), most)
    return as_indices(picks, "batch_sampler"), np.array(bounds)


def _refuse_endless(count: int, most: int) -> None:
    if count > most:
        raise LoaderError(
            f"The sampler has given over {most:,} indices for one epoch, and may never end. Make it stop after an "
            "epoch or, if an epoch is that long, give it a __len__."
        )


def checksum(indices: Indices) -> str:
    return hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()[:16]


def _checked(indices: Indices, size: int, what: str) -> Indices:
    wrong = indices[(indices < 0) | (indices >= size)]
    if len(wrong):
        raise LoaderError(f"{what} holds {wrong[0]}, but the {size:,} samples are numbered 0 to {size - 1}.")
    return indices
