"""Finds a RemoteDataset's states in a checkpoint, without running its code or reading its tensors."""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loader_server.errors import ServerError

State = dict[str, Any]

_KEYS = {"version", "epoch", "samples", "complete", "fingerprint", "seed", "order"}


class _Inert(dict[Any, Any]):
    """Stands in for every class and function that a pickle names."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, storage: object) -> None:
        return None


def read_states(path: Path) -> dict[str, State]:
    """By the keys that lead to each, joined with dots."""
    try:
        states = dict(_search(_load(path), (), set()))
    except OSError as error:
        raise ServerError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged pickle may raise anything.
        raise ServerError(
            f"{path} is damaged, or not from torch.save, pickle or json ({error!r:.100})."
        ) from None
    if not states:
        raise ServerError(
            f"{path} holds no state of a RemoteDataset. Save its state_dict() in the checkpoint."
        )
    return states


def _load(path: Path) -> object:
    if path.suffix.lower() == ".json":
        return json.loads(path.read_bytes())
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _Unpickler(file).load()
    with zipfile.ZipFile(path) as archive:
        [name] = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        with archive.open(name) as member:
            return _Unpickler(member).load()


def _search(value: object, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, State]]:
    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict) and value.keys() >= _KEYS:
        yield ".".join(keys), value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _search(item, (*keys, str(key)), seen)
