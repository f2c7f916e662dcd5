"""Gets a Dataset to workers that are not forked from the trainer, as multiprocessing's spawn would.

Unlike there, what has no importable name (a lambda, a closure, a class from a notebook) goes by value, and no
tensor is moved into shared memory.
"""

import io
import multiprocessing
import pickle
from multiprocessing import context, reduction, spawn
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import torch

from loader_server.dataloader.pickling import addresses_in_trainer, is_importable


class Parcel(NamedTuple):
    preparation: bytes
    """What makes a new interpreter like the trainer's: its paths, its arguments and its main module."""
    pickled: bytes
    descriptors: list[int]
    """Those that the pickle refers to, which the new program must inherit."""

    def open(self) -> Any:
        process: Any = multiprocessing.current_process()
        process._inheriting = (
            True  # So a main module that iterates without a guard fails as it does in torch.
        )
        try:
            spawn.prepare(pickle.loads(self.preparation))
            unpickler = pickle.Unpickler(io.BytesIO(self.pickled))
            value = unpickler.load()
            addresses_in_trainer.update(unpickler.load())
            return value
        finally:
            del process._inheriting


def pack(value: object) -> Parcel:
    preparation, launcher = spawn.get_preparation_data("DataLoaderWorker"), _Launcher()
    file = io.BytesIO()
    context.set_spawning_popen(launcher)  # type: ignore[arg-type]
    try:
        pickler = _Pickler(file, has_main=any(key.startswith("init_main") for key in preparation))
        pickler.dump(value)
        pickler.dump([(kind, id(kind)) for kind in pickler.classes])
        return Parcel(pickle.dumps(preparation), file.getvalue(), launcher.descriptors)
    finally:
        context.set_spawning_popen(None)


class _Inherited(NamedTuple):
    descriptor: int

    def detach(self) -> int:
        return self.descriptor


class _Launcher:
    """What multiprocessing's shared values, locks and queues ask of the process that is being started."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, has_main: bool) -> None:
        self.classes: list[type] = []
        self._has_main = has_main
        self._reducers = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self.classes += [value] if isinstance(value, type) else []
            by_name = self._has_main and value.__module__ == "__main__" and is_importable(value)
            return NotImplemented if by_name else super().reducer_override(value)
        reducer = self._reducers.get(type(value))
        if reducer is None or _is_private(value):
            return NotImplemented
        return reducer(value)


def _is_private(value: object) -> bool:
    """Whether this is a tensor or its storage, in memory that the user has not shared."""
    if isinstance(value, torch.TypedStorage):
        value = value._untyped_storage
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and not value.is_shared()
