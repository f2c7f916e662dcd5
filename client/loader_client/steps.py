"""How the positions of an epoch are cut into steps, and each step among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    positions: range
    """This rank's. With padding they may reach past the end of the epoch, and then wrap round."""
    reached: int
    """How many samples of the epoch all ranks together have had after this step."""
    last: bool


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

    @property
    def ranks(self) -> tuple[int, int]:
        return self.share or (self.rank, self.world_size)

    def count(self, length: int, start: int = 0) -> int:
        """This rank's steps from position `start` to the end of an epoch of `length`."""
        full, closing = self._widths(length - start)
        return full + sum(width > self.rank for width in closing)

    def steps(self, length: int, start: int = 0) -> Iterator[Step]:
        full, closing = self._widths(length - start)
        count = self.count(length, start)
        # Whole turns round the order give the same indices, and each rank an augmentation of its own.
        offset = self.share[0] * length if self.share else 0
        for number in range(count):
            width = self.batch_size * self.world_size if number < full else closing[number - full]
            share, extra = divmod(width, self.world_size)
            first = offset + start + self.rank * share + min(self.rank, extra)
            start += width
            positions = range(first, first + share + (self.rank < extra))
            yield Step(positions, min(start, length), number == count - 1)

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
