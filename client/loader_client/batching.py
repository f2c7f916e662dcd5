"""Cuts an epoch's order into this rank's batches: evenly, as a batch sampler has cut it, or by aspect ratio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loader_client.buckets import Size, bucket_steps, nearest_buckets
from loader_client.connection import Connection
from loader_client.cursor import Invariants, Position
from loader_client.errors import LoaderError
from loader_client.order import EpochOrder, Indices, Order, checksum
from loader_client.sharding import Ranks, Sharding, Step


@dataclass
class Batching:
    connection: Connection
    order: Order
    ranks: Ranks
    batch_size: int | None
    """None with a batch sampler, whose batches are dealt as single samples would be."""
    drop_last: bool
    pad: bool
    buckets: Sequence[Size]
    _bucket_of: Indices | None = None
    _totals: tuple[EpochOrder, Sharding, tuple[int, int]] | None = None
    """The order and sharding whose steps `totals` last had to count, with its result."""

    @property
    def share(self) -> tuple[int, int] | None:
        return self.ranks.of_sampler(self.order.share)

    @property
    def bucket_of(self) -> Indices:
        """By index in the whole dataset."""
        if self._bucket_of is None:
            if "size" not in (info := self.connection.info()).params:
                raise LoaderError(
                    f"{info.name}: buckets set the parameter `size`, which the config does not declare. Add "
                    "`params: {size: 512}`, and the transforms `ResizeToCover: {param: size}` and "
                    "`RandomCrop: {param: size}`."
                )
            if "sizes" not in info.fields:
                raise LoaderError(
                    f"{info.name}: buckets need the images' sizes. Give your Dataset an attribute `sizes`, with "
                    "the height and width of each sample."
                )
            for size in self.buckets:
                self.connection.try_params({"size": list(size)})
            self._bucket_of = nearest_buckets(self.connection.field("sizes"), self.buckets)
        return self._bucket_of

    def sharding(self) -> Sharding:
        share = self.share
        if share and (self.buckets or self.order.repeats > 1):
            raise LoaderError(
                f"{'buckets' if self.buckets else 'repeats'} needs the whole epoch's order, but the sampler has a "
                "rank of its own. Use shuffle=True, or a sampler without a rank."
            )
        rank, world_size = (0, 1) if share else self.ranks.resolve(self.order.random)
        interleaved = self.order.repeats > 1
        return Sharding(self.batch_size or 1, rank, world_size, self.drop_last, self.pad, share, interleaved)

    def steps(self, order: EpochOrder, start: Position) -> Iterator[Step]:
        sharding = self.sharding()
        if self.drop_last and next(self._steps(sharding, order, Position(start.epoch)), None) is None:
            self._refuse_empty(sharding, order.length)
        return self._steps(sharding, order, start)

    def totals(self, epoch: int) -> tuple[int, int]:
        """This rank's batches and samples in a whole epoch."""
        sharding, size = self.sharding(), self.connection.info().size
        if not self.buckets and (length := self.order.length(size)) is not None:
            if self.drop_last and not sharding.count(length):
                self._refuse_empty(sharding, length)
            return sharding.count(length), sharding.samples(length)
        order = self.order.latest
        if order is None or order.epoch != epoch:
            order = self.order.of_epoch(size, epoch, peek=True)
        if self._totals is None or self._totals[:2] != (order, sharding):
            sizes = [len(step.positions) for step in self.steps(order, Position(epoch))]
            self._totals = order, sharding, (len(sizes), sum(sizes))
        return self._totals[2]

    def describe(self) -> Invariants:
        """What a checkpoint must agree on. None stands for what is not in use."""
        return {
            "order": self.order.describe(),
            "repeats": self.order.repeats if self.order.repeats > 1 else None,
            "buckets": [list(size) for size in self.buckets] or None,
            "image_shapes": checksum(self.bucket_of) if self.buckets else None,
        }

    def _steps(self, sharding: Sharding, order: EpochOrder, start: Position) -> Iterator[Step]:
        if self.buckets:
            return bucket_steps(sharding, order, self.buckets, self.bucket_of, start.by_bucket)
        steps = sharding.steps(order.length, start.samples)
        return steps if order.bounds is None else (_whole_batch(step, order.bounds) for step in steps)

    def _refuse_empty(self, sharding: Sharding, length: int) -> None:
        what, fix = "batches", "Use fewer ranks"
        if self.batch_size:
            what, fix = f"samples{' in their buckets' if self.buckets else ''}", "Lower batch_size"
        size = f"batch size {self.batch_size:,} " if self.batch_size else ""
        raise LoaderError(
            f"{self.connection.info().name}: {length:,} {what} do not fill one step ({size}on "
            f"{sharding.world_size} rank(s)), so drop_last=True would leave nothing. {fix}, or set "
            "drop_last=False."
        )


def _whole_batch(step: Step, bounds: Indices) -> Step:
    """The step's one position is the number of a batch."""
    turn, number = divmod(int(step.positions[0]), len(bounds) - 1)
    return step._replace(positions=np.arange(bounds[number], bounds[number + 1]) + turn * bounds[-1])
