"""`RemoteDataset`: what a training loop holds in place of a DataLoader."""

import copy
import inspect
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from loader_client import callers
from loader_client.agreement import Agreement
from loader_client.arguments import bucket_sizes, integer, param_value
from loader_client.batching import Batching
from loader_client.connection import Connection
from loader_client.cursor import Cursor, Invariants, Position, load_state, save_state
from loader_client.deliver.collate import Collator
from loader_client.deliver.placement import Placement
from loader_client.errors import LoaderError
from loader_client.iterator import Pass
from loader_client.order import Order
from loader_client.prefetch import Counts
from loader_client.receive.target import Server, Target
from loader_client.sharding import Ranks
from loader_client.views import DatasetView, SamplerView
from loader_protocol.messages import MAX_BATCH, MAX_INDEX, MAX_REPEATS, Params
from loader_protocol.report import profile_stats

log = logging.getLogger("loader_client")

_MAX_PREFETCH = 256


class RemoteDataset(IterableDataset[Any]):
    """Batches from a loader-server. Iterate over it directly; docs/client.md describes each argument.

    It connects on first use, and again by itself in a child process or after the server restarts.
    """

    _built = False

    def __init__(
        self,
        server: Server,
        name: str | None = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        device: str | int | torch.device = "cpu",
        pin_memory: bool = False,
        channels_last: bool = False,
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool | None = None,
        indices: Iterable[int] | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        repeats: int = 1,
        buckets: Iterable[tuple[int, int]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        with_index: bool = False,
        prefetch_batches: int = 4,
        timeout: float = 600.0,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if batch_sampler is None and batch_size is None:
            raise TypeError("RemoteDataset needs a batch_size, or a batch_sampler.")
        if batch_sampler is not None and (
            shuffle or repeats != 1 or any(each is not None for each in (batch_size, sampler, buckets))
        ):
            raise ValueError(
                "A batch_sampler makes the batches. Leave out batch_size, shuffle, sampler, repeats and buckets."
            )
        if buckets is not None and repeats != 1:
            raise ValueError("Give buckets or repeats, not both: a bucket would put all copies in one batch.")
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1, MAX_BATCH)
        self.drop_last = drop_last
        self.device = torch.device(device)
        self.pin_memory = pin_memory
        self.collate_fn = collate_fn
        self._channels_last = channels_last
        self._with_index = with_index
        self._depth = integer("prefetch_batches", prefetch_batches, 1, _MAX_PREFETCH)
        self._order = Order(
            shuffle,
            integer("seed", seed, -(2**63), 2**64 - 1),
            indices,
            sampler if batch_sampler is None else batch_sampler,
            batches=batch_sampler is not None,
            repeats=integer("repeats", repeats, 1, MAX_REPEATS),
        )
        ranks = Ranks(rank, world_size, shard)
        self._cursor = Cursor()
        self._counts = Counts()
        self._connection = Connection(Target.parse(server, name, key_file), timeout)
        self._batching = Batching(
            self._connection,
            self._order,
            ranks,
            self.batch_size,
            bool(drop_last),
            self._order.random if pad is None else bool(pad),
            [] if buckets is None else bucket_sizes(buckets),
        )
        self._agreement = Agreement(sharded=ranks.shard is not False)
        self._built = True

    def __setattr__(self, name: str, value: object) -> None:
        """Prefetched batches and the other ranks rely on the arguments. A subclass may add attributes."""
        public = self._built and not name.startswith("_")
        if public and (type(self) is RemoteDataset or name in inspect.signature(RemoteDataset).parameters):
            raise AttributeError(
                f"Setting {name} on a RemoteDataset would have no effect. Make a new one with the arguments that "
                "you want; load_state_dict(old.state_dict()) carries its place over."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """This rank's batches in the whole of the epoch that is under way, or else of the next."""
        return self._batching.totals(self._cursor.epoch)[0]

    def __iter__(self) -> Pass:
        if get_worker_info() is not None:
            raise LoaderError(
                "A RemoteDataset is inside a DataLoader with workers, each of which would repeat the whole "
                "epoch. It already gives batches: iterate over it directly."
            )
        callers.refuse_accelerate_loader()
        shared = self._connection, self._batching, self._cursor, self._counts, self._agreement, self._depth
        return Pass(*shared, self._collator)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without it, epochs count up from 0."""
        callers.restore_lightning_state()
        self._cursor.set_epoch(integer("epoch", epoch, 0, MAX_INDEX - 2))
        self._order.epoch_set_on_sampler()  # The later choice wins.

    def set_params(self, /, **values: object) -> None:
        """Set parameters that the config declares, from the next pass on. The others stay as they are."""
        params = {name: param_value(name, value) for name, value in values.items()}
        if self._batching.buckets and "size" in params:
            raise ValueError(
                "The buckets set size for each batch. For other sizes, make a new RemoteDataset."
            )
        self._connection.try_params(self._cursor.params | params)
        self._cursor.set_params(params)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as plain data. It is the same on every rank."""
        position = self._cursor.position
        if position.complete and self._batching.share:  # The shares may differ in length.
            position = position._replace(samples=0)
        return save_state(position, self._cursor.params, self._invariants(position, self._cursor.draw))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state, with any batch size or world size."""
        position, next_params = load_state(state_dict, lambda at: self._invariants(at, saved=state_dict))
        for params in (position.params, next_params):
            self._connection.try_params(params)
        if next_params | (own := self._cursor.params) != next_params:
            log.warning("The state has the parameters %s, which replace %s.", next_params, own)
        self._cursor.restore(position, next_params)
        self._order.epoch_set_on_sampler()  # The later choice wins.

    @property
    def params(self) -> Params:
        """Every parameter of the dataset, as the next pass will have it."""
        return copy.deepcopy(self._connection.info().params | self._cursor.upcoming.params)

    @property
    def world_size(self) -> int:
        """How many ranks share a pass: 1 if this one gets every sample."""
        return self._batching.sharding().ranks[1]

    @property
    def classes(self) -> list[str]:
        return self._connection.info().classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def category_ids(self) -> list[int]:
        """COCO's id for each of `classes`."""
        return self._connection.info().category_ids

    @property
    def targets(self) -> list[Any]:
        """The label of every sample, by index in the whole dataset."""
        return self._connection.field("targets")

    @property
    def paths(self) -> list[str]:
        return self._connection.field("paths")

    @property
    def image_ids(self) -> list[int]:
        return self._connection.field("image_ids")

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The height and width of every sample's image, before the transforms."""
        return self._connection.field("sizes")

    @property
    def dataset(self) -> DatasetView:
        return DatasetView(self, lambda: self._order.population(self._connection.info().size), self._sample)

    @property
    def sampler(self) -> SamplerView:
        return SamplerView(self.set_epoch, lambda: self._batching.totals(self._cursor.epoch)[1])

    @property
    def batch_sampler(self) -> SamplerView | None:
        """Lightning reads it from any loader that has a `sampler`."""
        return SamplerView(self.set_epoch, self.__len__) if self._order.batches else None

    def stats(self) -> dict[str, float]:
        """Totals since the first batch was asked for, and the servers' profile of the user's own Dataset."""
        counts = dict(vars(self._counts))
        first_asked = counts.pop("first_asked")
        seconds = time.monotonic() - first_asked if first_asked else 0.0
        return {
            **counts,
            "seconds": seconds,
            "images_per_second": counts["samples"] / seconds if seconds else 0.0,
            **profile_stats(list(self._connection.target.profiles.values())),
        }

    def close(self) -> None:
        """Give back the thread and the sockets. Using the dataset again connects anew."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collator(self) -> Collator:
        placement = Placement(self.device, self.pin_memory, self._channels_last)
        return Collator(self._connection.info().name, placement, self.collate_fn, self._with_index)

    def _sample(self, position: int) -> Any:
        """As an unshuffled pass would give it."""
        start, batching = self._cursor.upcoming, self._batching
        index = int(self._order.chosen(np.array([position]), self._connection.info().size)[0])
        size: Params = {"size": list(batching.buckets[batching.bucket_of[index]])} if batching.buckets else {}
        return self._connection.sample(
            self._order.seed, self._cursor.epoch, position, index, start.params | size
        )

    def _invariants(
        self, position: Position, draw: str = "", saved: Mapping[str, Any] | None = None
    ) -> Invariants:
        info, order = self._connection.info(), self._order
        invariants: Invariants = {"size": info.size, "fingerprint": info.fingerprint}
        if saved and info.former_fingerprint and saved.get("fingerprint") == info.former_fingerprint:
            invariants["fingerprint"] = info.former_fingerprint
        invariants |= {"seed": order.seed, **self._batching.describe()}
        if order.sampler is None or not position.samples or position.complete:
            return invariants
        share = self._batching.share
        by_share = "world_size" in saved if saved else share is not None
        if by_share:  # Each rank has a draw of its own, which a common state cannot hold.
            return invariants | order.describe_share(share[1] if share else 1)
        return invariants | {"draw": draw or order.of_epoch(info.size, position.epoch, peek=True).draw}
