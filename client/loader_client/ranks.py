"""Which rank of how many this process is, and whether it takes only its share."""

import os
from dataclasses import dataclass

import torch.distributed

from loader_client.errors import LoaderError
from loader_client.samplers import Share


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
            ours = self.resolve(True)
            rank, world_size = ours[0] if rank is None else rank, world_size or ours[1]
        return (rank, world_size) if rank < world_size > 1 else None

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
