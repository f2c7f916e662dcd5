"""One pass over a RemoteDataset.

- A pass takes its epoch when it is first asked for a batch.
- One that starts while another holds the cursor is a peek, and leaves no trace, until it is asked again.
- A batch that cannot be made raises once, and is left out. After any other error, the same batch comes next.
"""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from loader_client.agreement import Agreement, Values
from loader_client.connection import Connection
from loader_client.cursor import Cursor, Position
from loader_client.errors import LoaderError
from loader_client.order import Order, checksum
from loader_client.prefetch import Counts, Prefetch
from loader_client.receive.pending import Assemble
from loader_client.steps import Sharding

_PEEK_STEPS = 16
"""One rank may look at this many batches alone. A pass that goes further, or to its end, is every rank's."""
_FEWEST_TELLING = 16
"""Shorter draws may be equal by chance."""
_first_epochs: dict[object, int] = {}
"""How often this process has run epoch 0 of each random stream without having chosen it."""


@dataclass
class Shared:
    """What the passes of one loader have in common."""

    connection: Connection
    order: Order
    cursor: Cursor
    counts: Counts
    agreement: Agreement
    depth: int


class Pass(Iterator[Any]):
    def __init__(
        self, shared: Shared, split: Callable[[], Sharding], collator: Callable[[], Assemble]
    ) -> None:
        self._shared = shared
        self._find_split = split
        self._collator = collator
        self._batches: Prefetch | None = None
        self._draw = ""
        self._checked = False
        self._ended = False

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        if self._batches is None:
            self._batches = self._open()
        elif self._peeking and self._batches.taken:
            self._stop_peeking()
        batches, cursor = self._batches, self._shared.cursor
        self._refill(batches)
        if not self._checked and (batches.taken >= _PEEK_STEPS or not batches):
            self._check_ranks()
        if not batches:
            if not cursor.pending:
                self._move(Position(self._start.epoch, batches.reached or self._start.samples, True))
            self.close()
            raise StopIteration
        step, batch = batches.take(lambda: self._refill(batches, spent=1))
        if not self._peeking:
            self._move(Position(self._start.epoch, step.reached, step.last))
            if step.last and self._start.epoch == 0:
                self._warn_of_replay()
        return batch

    def close(self) -> None:
        """End the pass, and cancel its prefetched batches. Dropping it does the same."""
        self._ended = True
        self._shared.cursor.release(self)
        if self._batches is not None:
            self._batches.cancel()

    def _open(self) -> Prefetch:
        """Nothing is used up if this fails, so it may be tried again."""
        shared, cursor, order = self._shared, self._shared.cursor, self._shared.order
        self._split = self._find_split()
        if (epoch := order.epoch_set_on_sampler()) is not None:
            cursor.set_epoch(epoch)
        self._start, self._peeking = cursor.upcoming, cursor.holder is not None
        self._unsure = cursor.abandoned and self._split.ranks[1] > 1 and order.random
        if not self._peeking:
            self._refuse_unsure_epoch()
        shared.agreement.check_settings(*self._split.ranks, self._settings())
        if self._start.complete:
            cursor.begin(self._start)
            self.close()
            raise StopIteration
        batches = self._take_guess()
        if batches is None:
            batches = self._plan(self._start, guess=False)
        weakref.finalize(self, batches.cancel)
        if not self._peeking:
            cursor.begin(self._start)
            self._move(self._start)
        return batches

    def _stop_peeking(self) -> None:
        shared = self._shared
        if shared.order.sampler is not None:  # The peek drew from a copy.
            shared.order.of_epoch(shared.connection.info().size, self._start.epoch)
        self._peeking = False
        self._drop_guess()
        shared.cursor.begin(self._start)
        self._move(self._start)

    def _move(self, place: Position) -> None:
        self._shared.cursor.move(self, place, self._draw)

    def _take_guess(self) -> Prefetch | None:
        connection = self._shared.connection
        if self._peeking or (guess := connection.guess) is None:
            return None
        if self._start != Position(guess.epoch):
            self._drop_guess()
            return None
        connection.guess = None
        guess.confirm()
        return guess

    def _drop_guess(self) -> None:
        guess, self._shared.connection.guess = self._shared.connection.guess, None
        if guess is not None:
            guess.cancel()

    def _plan(self, start: Position, *, guess: bool) -> Prefetch:
        shared, order = self._shared, self._shared.order
        indices = order.of_epoch(shared.connection.info().size, start.epoch, scratch=self._peeking)
        if order.sampler is not None:
            self._draw = checksum(indices)
        steps = self._split.steps(len(indices), start.samples)
        return Prefetch(order.seed, start.epoch, indices, steps, shared.counts, guess=guess)

    def _refill(self, batches: Prefetch, spent: int = 0) -> None:
        connection, depth = self._shared.connection, self._shared.depth + spent
        receiver, assemble = connection.receiver(), connection.assembler(self._collator)
        batches.fill(1 if self._peeking else depth, receiver, assemble)
        # A sampler is never run ahead of time: the loop may change its weights between epochs.
        if len(batches) < depth and self._shared.order.sampler is None and not self._peeking:
            if connection.guess is None:
                connection.guess = self._plan(Position(batches.epoch + 1), guess=True)
            connection.guess.fill(depth - len(batches), receiver, assemble)

    def _refuse_unsure_epoch(self) -> None:
        if self._unsure:
            raise LoaderError(
                "The last pass stopped early, perhaps on this rank alone, so the ranks may disagree about "
                "the epoch. Call set_epoch(epoch) of the RemoteDataset on every rank before each pass."
            )

    def _settings(self) -> Values:
        info, order, split = self._shared.connection.info(), self._shared.order, self._split
        settings: Values = {"dataset": f"{info.name}, {info.size:,} samples ({info.fingerprint})"}
        settings |= {"order": order.describe(), "batch size": split.batch_size}
        settings |= {"drop_last": bool(split.drop_last), "pad": bool(split.pad)}
        if order.random:
            settings["seed"] = order.seed
        return settings | order.describe_share(split.ranks[1])

    def _check_ranks(self) -> None:
        shared, order, split = self._shared, self._shared.order, self._split
        self._refuse_unsure_epoch()
        if order.random:
            place = {"epoch": self._start.epoch, "place to resume from": self._start.samples}
            draw = {"sampler's draw": self._draw}
            first = shared.agreement.check_pass(*split.ranks, place if split.share else place | draw, draw)
            if split.share and first and first["sampler's draw"] == self._draw:
                self._refuse_equal_shares(first["rank"])
            shared.agreement.count_pass()
        self._checked = True

    def _refuse_equal_shares(self, other: int) -> None:
        """Equal shares are what RepeatAugSampler may be after. From our seeding, they are an accident."""
        order = self._shared.order
        if len(order.sampler) >= _FEWEST_TELLING and order.follows_seed(self._start.epoch):
            raise LoaderError(
                f"The sampler has a rank of its own, but gives rank {self._split.ranks[0]} the same samples as "
                f"rank {other}, since its generators are seeded alike on all ranks. Have it seed a generator "
                "from its rank in __iter__, or use a sampler for the whole epoch, without a rank."
            )

    def _warn_of_replay(self) -> None:
        order, info = self._shared.order, self._shared.connection.info()
        if not (order.random or info.random) or self._shared.cursor.chosen:
            return
        stream = (info.name, info.fingerprint, info.recipe, order.seed, order.describe(), self._draw)
        key = (os.getpid(), self._split.ranks, stream)
        _first_epochs[key] = _first_epochs.get(key, 0) + 1
        if _first_epochs[key] == 2:
            warnings.warn(
                "A new RemoteDataset has replayed epoch 0, with the same order and augmentation. That is right "
                "for a new experiment. For a new epoch, or another pass of test-time augmentation, keep the "
                "dataset or call set_epoch(epoch).",
                stacklevel=3,
            )
