"""The checkpoint format: plain data that holds no path, time, rank or batch size."""

from collections.abc import Callable, Mapping
from typing import Any

from loader_client.cursor import Position
from loader_client.errors import LoaderError

VERSION = 1

Basis = dict[str, int | str]
"""What must be the same for a place to mean the same."""


def save(place: Position, basis: Basis) -> dict[str, Any]:
    return {"version": VERSION, **place._asdict(), **basis}


def load(state: Mapping[str, Any], basis_at: Callable[[Position], Basis]) -> Position:
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise LoaderError(
            f"This state has format version {version}, and this release reads version {VERSION}. "
            "Upgrade loader-server."
        )
    kinds = [type(state.get(name)) for name in ("version", *Position._fields)]
    if kinds != [int, int, int, bool] or state["epoch"] < 0 or state["samples"] < 0:
        raise LoaderError(f"This is not a RemoteDataset's state_dict: its keys are {list(state)!r:.200}.")
    place = Position(*(state[name] for name in Position._fields))
    for name, value in basis_at(place).items():
        if state.get(name) != value:
            raise LoaderError(
                f"Cannot resume: the state was saved with {name} {state.get(name)!r}, and this dataset has "
                f"{name} {value!r}. Use the same data and order, or call set_epoch to start an epoch afresh."
            )
    return place
