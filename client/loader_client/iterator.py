"""One pass over a RemoteDataset.

- A pass takes its epoch when it is first asked for a batch.
- One that starts while another holds the cursor is a peek, and leaves no trace, until it is asked again.
- A batch that cannot be made raises once, and is left out. After any other error, the same batch comes next.
"""

import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from loader_client.agreement import Agreement, Values
from loader_client.batching import Batching
from loader_client.connection import Connection
from loader_client.cursor import Cursor, Position
from loader_client.errors import LoaderError
from loader_client.order import EpochOrder
from loader_client.prefetch import Counts, Prefetch
from loader_client.receive.pending import Assemble

_PEEK_STEPS = 16
"""One rank may look at this many batches alone. A pass that goes further, or to its end, is every rank's."""
_MIN_COMPARED_DRAW = 16
"""Shorter draws may be equal by chance."""
_first_epochs: dict[object, int] = {}
"""How often this process has run epoch 0 of each random stream without having chosen it."""


@dataclass(eq=False, repr=False)
class Pass(Iterator[Any]):
    """The fields belong to the dataset, and all of its passes share them."""

    connection: Connection
    batching: Batching
    cursor: Cursor
    counts: Counts
    agreement: Agreement
    depth: int
    make_collator: Callable[[], Assemble]

    def __post_init__(self) -> None:
        self.order = self.batching.order
        self.skipped = 0
        """Steps to leave out at the start."""
        self._batches: Prefetch | None = None
        self._draw = ""
        self._ranks_checked = False
        self._ended = False

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        if self._batches is None:
            self._batches = self._open()
        elif self._peeking and self._batches.taken:
            self._take_cursor()
        batches = self._batches
        self._refill(batches, self.depth)
        if not self._ranks_checked and (batches.taken >= _PEEK_STEPS or not batches):
            self._check_ranks(batches.order)
        if not batches:
            if not self.cursor.has_next_start:
                self.cursor.move(self, batches.reached._replace(complete=True), self._draw)
            self.close()
            raise StopIteration
        # The batch that is being taken still counts as one of the queue.
        batch = batches.take(lambda: self._refill(batches, self.depth + 1))
        if not self._peeking:
            self.cursor.move(self, batches.reached, self._draw)
            if batches.reached.complete and self._start.epoch == 0:
                self._warn_of_replay()
        return batch

    def close(self) -> None:
        """End the pass, and cancel its prefetched batches. Dropping it does the same."""
        self._ended = True
        self.cursor.release(self)
        if self._batches is not None:
            self._batches.cancel()

    def _open(self) -> Prefetch:
        """Nothing is used up if this fails, so it may be tried again."""
        self._sharding = self.batching.sharding()
        if (epoch := self.order.epoch_set_on_sampler()) is not None:
            self.cursor.set_epoch(epoch)
        self._start, self._peeking = self.cursor.upcoming, self.cursor.holder is not None
        self._epoch_ambiguous = self.cursor.abandoned and self._sharding.ranks[1] > 1 and self.order.random
        if not self._peeking:
            self._refuse_ambiguous_epoch()
        self.agreement.check(self._sharding.ranks, "settings", 0, self._settings())
        if self._start.complete:
            self.cursor.begin(self._start)
            self.close()
            raise StopIteration
        batches = None if self._peeking else self.connection.speculative
        if batches is not None and self._start == batches.start:
            self.connection.speculative = None
            batches.confirm()
        else:
            batches = self._plan(self._start, speculative=False)
        weakref.finalize(self, batches.cancel)
        if not self._peeking:
            self._take_cursor()
        return batches

    def _take_cursor(self) -> None:
        """Become the pass that checkpoints follow. Speculative batches that it has not taken were wrong."""
        if self._peeking and self.order.sampler is not None:  # The peek's draw was taken back.
            self.order.of_epoch(self.connection.info().size, self._start.epoch)
        self._peeking = False
        if self.connection.speculative is not None:
            self.connection.speculative.cancel()
            self.connection.speculative = None
        self.cursor.begin(self._start)
        self.cursor.move(self, self._start, self._draw)

    def _plan(self, start: Position, *, speculative: bool) -> Prefetch:
        order = self.order.of_epoch(self.connection.info().size, start.epoch, peek=self._peeking)
        if self.order.sampler is not None:
            self._draw = order.draw
        steps = itertools.islice(self.batching.steps(order, start), 0 if speculative else self.skipped, None)
        stride = self._sharding.world_size if self._sharding.interleaved else 1
        return Prefetch(order, start, steps, stride, self.connection.receiver(), self.counts, speculative)

    def _refill(self, batches: Prefetch, depth: int) -> None:
        connection, receiver = self.connection, self.connection.receiver()
        assemble = connection.assemble = connection.assemble or self.make_collator()
        batches.fill(1 if self._peeking else depth, receiver, assemble)
        # A sampler is never run ahead of time: the loop may change its weights between epochs.
        if len(batches) < depth and self.order.sampler is None and not self._peeking:
            if connection.speculative is None:
                start = Position(batches.order.epoch + 1, params=self.cursor.params)
                connection.speculative = self._plan(start, speculative=True)
            connection.speculative.fill(depth - len(batches), receiver, assemble)

    def _refuse_ambiguous_epoch(self) -> None:
        if self._epoch_ambiguous:
            raise LoaderError(
                "The last pass stopped early, perhaps on this rank alone, so the ranks may disagree about "
                "the epoch. Call set_epoch(epoch) of the RemoteDataset on every rank before each pass."
            )

    def _settings(self) -> Values:
        info, order, sharding = self.connection.info(), self.order, self._sharding
        settings: Values = {"dataset": f"{info.name}, {info.size:,} samples ({info.fingerprint})"}
        settings |= {**self.batching.describe(), "batch size": self.batching.batch_size}
        settings |= {"drop_last": bool(sharding.drop_last), "pad": bool(sharding.pad)}
        if order.random:
            settings["seed"] = order.seed
        return settings | order.describe_share(sharding.ranks[1])

    def _check_ranks(self, order: EpochOrder) -> None:
        self._refuse_ambiguous_epoch()
        if self.order.random:
            position: Values = {"epoch": self._start.epoch, "place to resume from": self._start.samples}
            position["parameters"] = self._start.params
            draw = {"sampler's draw": self._draw}
            common = position if self._sharding.share else position | draw
            first = self.agreement.check(self._sharding.ranks, "pass", self.agreement.passes, common, **draw)
            if self._sharding.share and first and first["sampler's draw"] == self._draw:
                self._refuse_equal_shares(first["rank"], len(order.indices))
            self.agreement.passes += 1
        self._ranks_checked = True

    def _refuse_equal_shares(self, other: int, length: int) -> None:
        """Equal shares are what RepeatAugSampler may be after. From our seeding, they are an accident."""
        if length >= _MIN_COMPARED_DRAW and self.order.follows_seed(
            self.connection.info().size, self._start.epoch
        ):
            raise LoaderError(
                f"The sampler has a rank of its own, but gives rank {self._sharding.ranks[0]} the same samples as "
                f"rank {other}, since its generators are seeded alike on all ranks. Have it seed a generator "
                "from its rank in __iter__, or use a sampler for the whole epoch, without a rank."
            )

    def _warn_of_replay(self) -> None:
        order, info = self.order, self.connection.info()
        if not (order.random or info.random) or self.cursor.epoch_chosen:
            return
        stream = (info.name, info.fingerprint, info.recipe, order.seed, self._draw)
        key = (
            os.getpid(),
            self._sharding.ranks,
            stream,
            repr((self._start.params, self.batching.describe())),
        )
        _first_epochs[key] = _first_epochs.get(key, 0) + 1
        if _first_epochs[key] == 2:
            warnings.warn(
                "A new RemoteDataset has replayed epoch 0, with the same order and augmentation. That is right "
                "for a new experiment. For a new epoch, or another pass of test-time augmentation, keep the "
                "dataset or call set_epoch(epoch).",
                stacklevel=3,
            )
