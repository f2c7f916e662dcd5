"""Any map-style Dataset, built once by the user's factory."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BeforeValidator

from loader_protocol.hashing import word
from loader_server.config.identity import identity
from loader_server.errors import ServerError
from loader_server.intercept.session import Optimize
from loader_server.runtime.inputs.recorder import watching
from loader_server.runtime.user_code import Generators, blaming_user, load_factory, seed_globals
from loader_server.sample.field import Value
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, SampleKey, Source, SourceSpec

_BUILD_SEED = 0
_Part = Annotated[str, BeforeValidator(lambda key: str(key) if isinstance(key, int | float) else key)]


def _factory_name(factory: Any) -> Any:
    """A config that is a dict may hold the function itself."""
    if callable(factory) and hasattr(factory, "__qualname__"):
        return f"{factory.__module__}:{factory.__qualname__}"
    return factory


class PythonSpec(SourceSpec):
    type: Literal["python"]
    factory: Annotated[str, BeforeValidator(_factory_name)]
    kwargs: Annotated[dict[str, Any], BeforeValidator(lambda keys: {} if keys is None else keys)] = {}
    persistent: bool = False
    """Keep the workers from epoch to epoch, with whatever the Dataset has stored in them."""
    optimize: Optimize = "auto"
    """Speed up its library calls: within 2 levels (auto), with no byte changed (exact), or not at all."""
    parts: dict[_Part, Literal["image", "mask", "keep"]] = {}
    """What the config's transforms take each part of a sample for, by its keys and positions, as in 1.depth."""
    classes: Literal["own"] | None = None
    """Says that its classes may be numbered unlike those of another split."""

    def open(self, context: Context) -> Source:
        named = [value for value in self.kwargs.values() if isinstance(value, str | os.PathLike)]
        with blaming_user(f"building {self.factory}"), watching(named):
            # A module may draw numbers as it is imported, and torch can be seeded only once it is there.
            import torch.utils.data

            seed_globals(_BUILD_SEED)
            factory = load_factory(self.factory, context.base)
            seed_globals(_BUILD_SEED)
            dataset = factory(**self.kwargs)
            if isinstance(dataset, torch.utils.data.IterableDataset) or not _is_map_style(dataset):
                raise ServerError(self._refusal(dataset))
            source = PythonSource(dataset)
        source.persistent, source.optimize, source.parts = self.persistent, self.optimize, self.parts
        arguments, outline = _portable(self.kwargs), source.outline()
        source.fingerprint = identity(self.factory, arguments, outline)
        with contextlib.suppress(TypeError, ValueError):
            text = json.dumps((self.factory, arguments, outline), default=str)
            source.former_fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]
        return source

    def _refusal(self, dataset: object) -> str:
        kind = type(dataset).__name__
        if isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
            return (
                f"{self.factory} returned an IterableDataset ({kind}), but samples are asked for by index. "
                "Give it __len__ and __getitem__ as a Dataset or, for WebDataset shards, use type: tar."
            )
        hint = " Return the DataLoader's dataset." if kind == "DataLoader" else ""
        return f"{self.factory} returned a {kind}, not one Dataset with __len__ and __getitem__.{hint}"


class PythonSource(Source):
    field_names = ("value",)
    has_state = True
    parts: Mapping[str, str] = {}

    def __init__(self, dataset: Any) -> None:
        self.size = len(dataset)
        self.classes = _classes(dataset)
        self._dataset = dataset
        self._targets, self._sizes = _listed(dataset, "targets"), _listed(dataset, "sizes")
        self._generators = Generators(dataset)
        self._reseeds, self._set_epochs = list(_hooks(dataset, "reseed")), list(_hooks(dataset, "set_epoch"))
        self._epoch: int | None = None

    def name(self, index: int) -> str:
        return f"sample {index}"

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        return Sample({"value": Value(self.finished(*key))})

    def finished(self, index: int, seed: int, epoch: int) -> object:
        """`__getitems__` is never used: a sample's draws would depend on its neighbours in the chunk."""
        if self._set_epochs and epoch != self._epoch:
            self._epoch = None
            self._seed(int(word("set_epoch", epoch)))  # What it draws must be the same in every worker.
            for set_epoch in self._set_epochs:
                set_epoch(epoch)
            self._generators, self._epoch = Generators(self._dataset), epoch
        self._seed(seed)
        return self._dataset[index]

    def splitter(self, max_pixels: int) -> Callable[[Sample], Sample]:
        from loader_server.sources.parts import take_apart  # Other sources do without its torch.

        return lambda sample: take_apart(sample.fields["value"].output(), self.parts, max_pixels)

    def arrange(self, outputs: dict[str, Any]) -> object:
        return outputs["value"].filled(outputs)

    def lists(self) -> dict[str, Callable[[int], Any]]:
        lists: dict[str, Callable[[int], Any]] = {}
        if (targets := self._targets) is not None:
            lists["targets"] = lambda index: targets[index].tolist()
        if (sizes := self._sizes) is not None and sizes.shape[1:] == (2,):
            lists["sizes"] = lambda index: tuple(map(int, sizes[index]))
        return lists

    def outline(self) -> object:
        """What can be known of the samples without making one."""
        chosen = [_hash(np.asarray(part.indices)) for part in _nested(self._dataset) if _is_subset(part)]
        return self.size, self.classes, chosen, None if self._targets is None else _hash(self._targets)

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        if self._generators.found:
            self._generators.seed(seed)
        for reseed in self._reseeds:
            reseed(seed >> 32)


def _is_map_style(dataset: object) -> bool:
    """A tuple or dict is refused: from a factory, that is several splits or a dataset and its facts."""
    splits = isinstance(dataset, list) and any(isinstance(d, _data().Dataset) for d in dataset[:1])
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexed and not splits and not isinstance(dataset, tuple | dict | str)


def _data() -> Any:
    return sys.modules["torch.utils.data"]


def _is_subset(dataset: object) -> bool:
    return isinstance(dataset, _data().Subset)


def _inner(dataset: Any) -> Sequence[Any]:
    """What torch's own wrappers hold. They pass on no attribute or call."""
    if isinstance(dataset, _data().ConcatDataset):
        return list(dataset.datasets)
    return [dataset.dataset] if _is_subset(dataset) else []


def _nested(dataset: Any) -> Iterator[Any]:
    yield dataset
    for part in _inner(dataset):
        yield from _nested(part)


def _hooks(dataset: Any, name: str) -> Iterator[Callable[[int], object]]:
    if callable(hook := getattr(dataset, name, None)):
        yield hook
    else:
        for part in _inner(dataset):
            yield from _hooks(part, name)


def _classes(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple | np.ndarray):
        return [str(name) for name in classes]
    first, *others = [_classes(part) for part in _inner(dataset)] or [[]]
    return first if all(other == first for other in others) else []


def _listed(dataset: Any, name: str) -> NDArray[Any] | None:
    """One number or row of numbers for each sample, if the dataset lists them in this attribute."""
    try:
        if hasattr(dataset, name):
            rows = np.asarray(getattr(dataset, name))
        else:
            parts = [_listed(part, name) for part in _inner(dataset)]
            rows = np.concatenate([part for part in parts if part is not None])
            if any(part is None for part in parts):
                return None
            if _is_subset(dataset):
                rows = rows[np.asarray(dataset.indices)]
    except (ValueError, TypeError, IndexError, RuntimeError):  # There are none, or they are not a table.
        return None
    fits = rows.dtype.kind in "biuf" and rows.ndim in (1, 2) and len(rows) == len(dataset)
    return rows if fits else None


def _hash(numbers: NDArray[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(numbers.tobytes()) if numbers.dtype.kind in "biuf" else ""


def _portable(value: Any) -> Any:
    """The arguments without the places that they name, which change when the data is moved."""
    if isinstance(value, Mapping):
        return sorted(((str(key), _portable(item)) for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list):
        return [_portable(item) for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return "" if isinstance(value, str) and (value.startswith(("/", "~")) or "://" in value) else value
