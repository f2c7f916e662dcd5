"""Gets the samples of one training step in the way that a trainer does, so that they are the same."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from loader_client import LoaderError, RemoteDataset
from loader_client.sharding import Sharding
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.server.launch import Server

MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Position:
    """The arguments of a trainer's `RemoteDataset`, and where its loop is."""

    seed: int
    epoch: int
    step: int
    batch_size: int
    world_size: int
    rank: int | None
    """None for all ranks."""
    shuffle: bool
    drop_last: bool

    @property
    def ranks(self) -> range:
        return range(self.world_size) if self.rank is None else range(self.rank, self.rank + 1)

    def __str__(self) -> str:
        text = f"seed {self.seed}, epoch {self.epoch}, step {self.step}, batch size {self.batch_size}"
        if self.world_size > 1:
            text += f", {'all ranks' if self.rank is None else f'rank {self.rank}'} of {self.world_size}"
        return text if self.shuffle else f"{text}, not shuffled"


class Fetched(NamedTuple):
    rank: int
    number: int
    """Its index in the dataset."""
    name: str
    sample: Any


def fetch(config: Config, name: str, position: Position) -> tuple[list[Fetched], list[str]]:
    """The step's samples, and the dataset's classes."""
    if position.batch_size * len(position.ranks) > MAX_SAMPLES:
        raise ServerError(f"One preview holds up to {MAX_SAMPLES:,} samples. Choose one rank with --rank.")
    # A server for this config may be running, and holding its address.
    private = dataclasses.replace(config, settings=config.settings.model_copy(update={"address": None}))
    with Server(private) as server, RemoteDataset(server.address, name, batch_size=1) as whole:
        try:
            paths = getattr(whole, "paths", None)
            return [
                Fetched(rank, index, paths[index] if paths else f"sample {index}", sample)
                for rank in position.ranks
                for sample, index in _batch(server.address, name, len(whole.dataset), position, rank)
            ], whole.classes
        except LoaderError as error:
            raise ServerError(str(error)) from None


def _batch(address: str, name: str, size: int, position: Position, rank: int) -> list[tuple[Any, int]]:
    sharding = Sharding(position.batch_size, 0, position.world_size, position.drop_last, position.shuffle)
    if position.step >= (steps := sharding.count(size)):
        raise ServerError(
            f"An epoch of {name} has {steps:,} steps at this batch size and world size, counted from 0, so there "
            f"is no step {position.step:,}. Give the step within its epoch, and --epoch."
        )
    before = max((step.reached for step in itertools.islice(sharding.steps(size), position.step)), default=0)
    with RemoteDataset(
        address, name, batch_size=position.batch_size, shuffle=position.shuffle, seed=position.seed,
        drop_last=position.drop_last, rank=rank, world_size=position.world_size,
        collate_fn=lambda samples: {"samples": samples}, with_index=True, prefetch_batches=1,
    ) as batches:  # fmt: skip
        batches.load_state_dict({**batches.state_dict(), "epoch": position.epoch, "samples": before})
        batch = next(iter(batches), None)
    return list(zip(batch["samples"], batch["index"].tolist(), strict=True)) if batch else []
