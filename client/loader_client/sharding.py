"""Which rank of how many this process is, and which positions of an epoch it takes in each step."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch.distributed

from loader_client.errors import LoaderError
from loader_client.order import Indices
from loader_client.samplers import Share
from loader_protocol.messages import Params


@dataclass
class Ranks:
    rank: int | None
    world_size: int | None
    shard: bool | None
    _first: tuple[int, int, int] | None = None
    """The process id, rank and world size at first use."""

    def __post_init__(self) -> None:
        if self.shard not in (None, False, True):
            raise ValueError(
                f"shard must be True, False or None, not {self.shard!r}. rank and world_size pick a shard."
            )
        self.shard = None if self.shard is None else bool(self.shard)
        if (self.rank is None) != (self.world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        if self.rank is not None and self.world_size is not None and not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank={self.rank} does not fit world_size={self.world_size}.")

    def of_sampler(self, share: Share | None) -> tuple[int, int] | None:
        """The rank and world size of a sampler that shards itself. What it does not say is this process's."""
        if share is None:
            return None
        rank, world_size = share.rank, share.world_size
        if rank is None or not world_size:
            ours = self.resolve(random_order=True)
            rank, world_size = ours[0] if rank is None else rank, world_size or ours[1]
        return (rank, world_size) if world_size > 1 and rank < world_size else None

    def resolve(self, random_order: bool) -> tuple[int, int]:
        """The rank and world size to shard by."""
        if self.shard is False:
            return 0, 1
        if self.rank is not None and self.world_size is not None:
            return self.rank, self.world_size
        rank, world_size = _discover()
        if self._first is None or self._first[0] != os.getpid():  # A child finds its own rank.
            self._first = (os.getpid(), rank, world_size)
        if self._first[1:] != (rank, world_size):
            raise LoaderError(
                f"This dataset was first used as rank {self._first[1]} of {self._first[2]}, and is now rank "
                f"{rank} of {world_size}. Call init_process_group first, or pass rank and world_size."
            )
        if world_size > 1 and self.shard is None and not random_order:
            raise LoaderError(
                f"This unshuffled pass runs on {world_size} ranks. Pass shard=True to give each rank its "
                "part (and add up their metrics), or shard=False to give this rank every sample."
            )
        return rank, world_size


def _discover() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise LoaderError(f"RANK={rank!r} does not fit WORLD_SIZE={world_size!r}. Correct or unset them.")
    return int(rank), int(world_size)


class Step(NamedTuple):
    positions: Indices
    """This rank's. With padding they may reach past the end of the epoch, and then wrap round."""
    reached: int
    """How many samples of the epoch all ranks together have had after this step."""
    last: bool
    by_bucket: tuple[int, ...] = ()
    """`reached`, for each bucket."""
    params: Params | None = None
    """What this batch sets, over the parameters of its pass."""
    alike: Indices | None = None
    """The positions whose samples had best replace a bad one."""


@dataclass(frozen=True)
class Sharding:
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    pad: bool
    """Repeat samples where there is no other way to give every rank the same number of steps."""
    share: tuple[int, int] | None = None
    """The rank and world size of a sampler that shards itself, whose order is not cut again."""
    interleaved: bool = False
    """Neighbouring positions go to different ranks. Otherwise a rank's part of a step is in one piece."""

    @property
    def ranks(self) -> tuple[int, int]:
        return self.share or (self.rank, self.world_size)

    def count(self, length: int, start: int = 0) -> int:
        """This rank's steps from position `start` to the end of an epoch of `length`."""
        full, tail_widths = self._widths(length - start)
        return full + sum(bool(self._part(start, width)) for width in tail_widths)

    def samples(self, length: int) -> int:
        full, tail_widths = self._widths(length)
        starts = itertools.accumulate(tail_widths, initial=0)
        return full * self.batch_size + sum(map(len, map(self._part, starts, tail_widths)))

    def steps(self, length: int, start: int = 0) -> Iterator[Step]:
        full, tail_widths = self._widths(length - start)
        count = self.count(length, start)
        # Whole turns round the order give the same indices, and each rank an augmentation of its own.
        offset = self.share[0] * length if self.share else 0
        for number in range(count):
            width = self.batch_size * self.world_size if number < full else tail_widths[number - full]
            part = self._part(start, width)
            start += width
            positions = np.arange(offset + part.start, offset + part.stop, part.step)
            yield Step(positions, min(start, length), number == count - 1)

    def _part(self, start: int, width: int) -> range:
        """This rank's positions among those of a step."""
        if self.interleaved:
            return range(start + (self.rank - start) % self.world_size, start + width, self.world_size)
        share, extra = divmod(width, self.world_size)
        first = start + self.rank * share + min(self.rank, extra)
        return range(first, first + share + (self.rank < extra))

    def _widths(self, remaining: int) -> tuple[int, list[int]]:
        """The number of full steps, and the sizes over all ranks of the steps that follow them."""
        world = self.world_size
        full, tail = divmod(max(remaining, 0), self.batch_size * world)
        if self.drop_last or not tail:
            return full, []
        if tail >= world:
            return full, [tail]
        if full and self.batch_size > 1:  # Borrow from the step before, so that no rank goes empty.
            return full - 1, [(self.batch_size - 1) * world + tail, world]
        return full, [world if self.pad else tail]
