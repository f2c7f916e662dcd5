"""Gets the samples of one training step in the way that a trainer does, so that they are the same."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loader_client import LoaderError, RemoteDataset
from loader_protocol.messages import Params
from loader_server.cli.preview.checkpoints import State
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
    repeats: int
    params: Params
    state: State = field(default_factory=dict)
    """If there is one, steps count from it."""

    def after(self, state: State) -> "Position":
        if state["order"] not in ("shuffled", "sequential"):
            raise ServerError(
                f"The state's order is {state['order']!r:.80}, which only the run's own sampler or indices can "
                "give. Load it there, and log the batch's indices with with_index=True."
            )
        shuffle, repeats = state["order"] == "shuffled", state.get("repeats", 1)
        epoch = state["epoch"] + state["complete"]
        return dataclasses.replace(
            self, seed=state["seed"], epoch=epoch, shuffle=shuffle, repeats=repeats, state=state
        )

    @property
    def ranks(self) -> range:
        return range(self.world_size) if self.rank is None else range(self.rank, self.rank + 1)

    def __str__(self) -> str:
        resumed = f" after {self.state['samples']:,} samples" if self.state.get("complete") is False else ""
        text = (
            f"seed {self.seed}, epoch {self.epoch}, step {self.step}{resumed}, batch size {self.batch_size}"
        )
        if self.world_size > 1:
            text += f", {'all ranks' if self.rank is None else f'rank {self.rank}'} of {self.world_size}"
        return text if self.shuffle else f"{text}, not shuffled"


class Fetched(NamedTuple):
    rank: int
    number: int
    """Its index in the dataset."""
    name: str
    sample: Any


def fetch(
    config: Config, name: str, position: Position, states: dict[str, State]
) -> tuple[list[Fetched], list[str], Position]:
    """The step's samples, the dataset's classes, and the position as one of a checkpoint's `states` has it."""
    if position.batch_size * len(position.ranks) > MAX_SAMPLES:
        raise ServerError(f"One preview holds up to {MAX_SAMPLES:,} samples. Choose one rank with --rank.")
    # A server for this config may be running, and holding its address.
    private = dataclasses.replace(config, settings=config.settings.model_copy(update={"address": None}))
    with Server(private) as server, RemoteDataset(server.address, name, batch_size=1) as whole:
        try:
            if states:
                position = position.after(_state_of(name, whole, states))
            paths = getattr(whole, "paths", None)
            samples = [
                Fetched(rank, index, paths[index] if paths else f"sample {index}", sample)
                for rank in position.ranks
                for sample, index in _batch(server.address, name, position, rank)
            ]
            return samples, whole.classes, position
        except (LoaderError, ValueError) as error:
            raise ServerError(str(error)) from None


def _state_of(name: str, dataset: RemoteDataset, states: dict[str, State]) -> State:
    fingerprint = dataset.state_dict()["fingerprint"]
    fitting = {key: state for key, state in states.items() if state["fingerprint"] == fingerprint} or states
    first, *others = fitting.values()
    if any(other != first for other in others):
        raise ServerError(
            f"The checkpoint holds several states for {name}. Choose one with --key: {', '.join(fitting)}."
        )
    return first


def _batch(address: str, name: str, position: Position, rank: int) -> list[tuple[Any, int]]:
    with RemoteDataset(
        address, name, batch_size=position.batch_size, shuffle=position.shuffle, seed=position.seed,
        drop_last=position.drop_last, rank=rank, world_size=position.world_size, repeats=position.repeats,
        buckets=position.state.get("buckets"), collate_fn=lambda samples: {"samples": samples}, with_index=True,
        prefetch_batches=1,
    ) as loader:  # fmt: skip
        if position.state:
            loader.load_state_dict(position.state)
        loader.set_epoch(position.epoch)
        loader.set_params(**position.params)
        batches = iter(loader)
        batches.skipped = position.step
        if batch := next(batches, None):
            return list(zip(batch["samples"], batch["index"].tolist(), strict=True))
        if rank == position.ranks[0]:  # The others may be a step short.
            raise ServerError(
                f"An epoch of {name} has {len(loader):,} steps at this batch size and world size, counted "
                f"from 0, so there is no step {position.step:,}{' after the state' if position.state else ''}. "
                "Give the step within its epoch."
            )
    return []
