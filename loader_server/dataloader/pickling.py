"""Indices and batches as pickles. They pass only between a trainer and the workers that descend from it.

A large buffer is left out of the pickle. It travels as a frame, which then is the tensor's memory.
"""

import contextlib
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from loader_server.intercept.floats import reduce_deferred

FRAME_BYTES = 1 << 16
"""ZeroMQ gives a frame of this size memory of its own, where small ones share theirs."""
PADDING = 8
"""Bytes before the data in a frame. ZeroMQ puts a frame 40 bytes into a block from malloc."""
_ALIGNMENT = 16

addresses_in_trainer: dict[type, int] = {}
"""For the classes that a worker has unpickled. After a fork, a class has the same address on both sides."""


def dumps(value: object, keep_in: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """`keep_in` is offered each buffer, and says whether it is to go into the pickle."""
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=keep_in).dump(value)
    return file.getvalue()


def loads(pickled: bytes | memoryview, frames: Sequence[memoryview] = ()) -> Any:
    return pickle.loads(pickled, buffers=[_aligned(frame[PADDING:]) for frame in frames])


def is_importable(value: Any) -> bool:
    """Whether pickle can refer to this class or function by its name."""
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return bool(value.__module__ == "builtins")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            reduced = reduce_deferred(value)
            return _reduce_tensor(value) if reduced is NotImplemented else reduced
        if type(value) is np.ndarray and not value.flags.writeable:  # It would arrive read-only.
            return value.copy("K").__reduce_ex__(5)
        if isinstance(value, type | FunctionType) and not is_importable(value):
            if isinstance(value, type):
                address = addresses_in_trainer.get(value, id(value))
                return _find_class, (value.__name__, address, _by_value(value))
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own way writes a file of the whole storage, of which the tensor may be one row."""
    kind = type(tensor)
    if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or torch._C._dispatch_keys(tensor).has(
        torch._C.DispatchKey.Python
    ):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or not tensor.numel()
        if special or not tensor.is_cpu or tensor.layout != torch.strided:
            return NotImplemented
        dense = tensor.resolve_conj().resolve_neg()
        if not (dense.is_contiguous() or _is_dense(dense)):
            dense = dense.clone()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        arguments = pickle.PickleBuffer(data.data), dense.dtype, tuple(dense.shape), dense.stride()
    state = torch._utils._get_obj_state(tensor)  # type: ignore[no-untyped-call]
    if kind is torch.Tensor and not state:
        return _tensor, arguments
    return torch._tensor._rebuild_from_type_v2, (_tensor, kind, arguments, state or {})


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Not a view, since autograd treats those apart."""
    tensor = torch.frombuffer(data, dtype=dtype)
    return tensor.set_(tensor.untyped_storage(), 0, shape, strides)


def _aligned(data: memoryview) -> Any:
    array = np.frombuffer(data, np.uint8)
    return array if array.flags.writeable and array.ctypes.data % _ALIGNMENT == 0 else array.copy()


@functools.lru_cache(maxsize=256)
def _by_value(kind: type) -> bytes:
    with contextlib.suppress(Exception):  # The other side most likely has the class anyway.
        return bytes(cloudpickle.dumps(kind))
    return b""


@functools.lru_cache(maxsize=256)
def _find_class(name: str, address: int, by_value: bytes) -> Any:
    """A class with no importable name: this process's own if it has that, and else a copy."""
    classes: list[type] = [object]
    seen = {id(object)}
    subclasses: Callable[[type], list[type]] = type.__subclasses__
    for kind in classes:
        fresh: list[type] = [each for each in subclasses(kind) if id(each) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
    own = [kind for kind in classes if id(kind) == address and kind.__name__ == name]
    return own[0] if own else pickle.loads(by_value)
