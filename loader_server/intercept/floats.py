"""A float32 tensor that holds uint8 pixels until something touches it. If nothing does, the trainer converts them.

A `DeferredTensor` has no storage. At its first use the object itself turns into the tensor that it stood for, so
aliases, in-place edits and errors are torch's own.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from loader_protocol.samples import Finish, Step
from loader_server.intercept.session import current

Levels = NDArray[np.uint8]

_METADATA = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_nested", "is_cuda", "requires_grad")
    ),
}


@dataclass(slots=True)
class Floats:
    """The values of a `DeferredTensor` and of its aliases."""

    levels: Levels
    """An image or a batch, channels first, with the strides of the floats. Nobody ever writes to them."""
    steps: tuple[Step, ...]
    exact: bool = field(default_factory=lambda: current.optimize != "auto")
    touched: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """The rows of a batch that had other values when it was stacked."""
    made: torch.Tensor | None = None

    @property
    def finish(self) -> Finish:
        return _finish(self.steps, self.exact)

    def make(self) -> torch.Tensor:
        if self.made is None:
            made = torch.from_numpy(self.levels).to(torch.float32)
            for step in self.steps:
                values = torch.tensor(step.values, dtype=torch.float32).view(-1, 1, 1)
                getattr(made, f"{step.operation}_")(values)
            for row, touched in self.touched.items():
                made[row] = torch.from_numpy(touched)
            self.made = made
        return self.made


class _Alike(torch._C._TensorMeta):
    """Makes a class equal to the one that it stands for, since torchvision looks up `type(image)` in dicts."""

    kind: type[torch.Tensor]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.kind

    def __hash__(cls) -> int:
        return hash(cls.kind)


class DeferredTensor(torch.Tensor, metaclass=_Alike):
    kind = torch.Tensor
    _floats: Floats

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and (batch := _stack(*args, **kwargs)) is not None:
            return batch
        if func is torch.Tensor.float and len(args) == 1 and not kwargs:
            return args[0]
        if func not in _METADATA and _make_real([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what passes by `__torch_function__`, such as `torch.tensor` and TorchScript."""
        args, kwargs = tree_map_only(
            DeferredTensor, lambda tensor: tensor._floats.make(), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        if cls is torch.Tensor:
            return defer(self._floats)
        _make_real([self])
        return self.as_subclass(cls)


def defer(floats: Floats, kind: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
    levels = floats.levels
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        _deferred(kind), levels.shape, levels.strides, dtype=torch.float32, device="cpu"
    )
    tensor._floats = floats
    return tensor  # type: ignore[no-any-return]


def untouched(value: object) -> Floats | None:
    """The values of a deferred tensor, if its floats have not been made."""
    return value._floats if isinstance(value, DeferredTensor) and value._floats.made is None else None


def reduce_deferred(value: object) -> Any:
    """For a pickler's `reducer_override`. The result is NotImplemented unless `value` can travel as uint8."""
    if not isinstance(value, DeferredTensor):
        return NotImplemented
    floats = untouched(value)
    if floats is None or len(vars(value)) > 1:  # Attributes of the user's need torch's own pickling.
        _make_real([value])
        return NotImplemented
    if value.kind is not torch.Tensor:
        return value.kind, (defer(floats),)
    from loader_client.deliver.floats import (
        rebuild_floats,
    )  # Only the workers of a DataLoader need the client.

    arguments = (planar(floats.levels), floats.finish)
    return rebuild_floats, (*arguments, floats.touched) if floats.touched else arguments


def planar(levels: Levels) -> Levels:
    """The same values, contiguous."""
    if levels.flags.c_contiguous:
        return levels
    planes = np.empty(levels.shape, np.uint8)
    _copy(levels, planes)
    return planes


def _copy(levels: Levels, planes: Levels) -> None:
    if levels.strides[0] == 1 < len(levels):  # NumPy takes several times as long to part channels.
        cv2.split(levels.transpose(1, 2, 0), list(planes))
    else:
        planes[...] = levels


@functools.cache
def _deferred(kind: type[torch.Tensor]) -> Any:
    return (
        DeferredTensor
        if kind is torch.Tensor
        else _Alike(kind.__name__, (DeferredTensor, kind), {"kind": kind})
    )


@functools.lru_cache(maxsize=64)
def _finish(steps: tuple[Step, ...], exact: bool) -> Finish:
    """One scale and shift is the quickest for the trainer, and differs from the steps in the last bits."""
    scale, shift = np.ones(1), np.zeros(1)
    for step in steps:
        operation = getattr(np, step.operation)
        shift = operation(shift, step.values)
        scale = scale * np.ones_like(shift) if step.operation == "add" else operation(scale, step.values)
    return Finish("float32", tuple(scale.tolist()), tuple(shift.tolist()), steps=steps if exact else ())


def _make_real(values: Iterable[object]) -> bool:
    """Turn the deferred tensors among these into real ones, and say whether there were any."""
    found = False
    for value in values:
        if isinstance(value, DeferredTensor):
            kind, alias = value.kind, torch.empty(0, dtype=torch.float32).set_(value._floats.make())
            del value._floats
            torch._C._swap_tensor_impl(value, alias)
            value.__class__, found = kind, True  # type: ignore[assignment]
        elif isinstance(value, list | tuple):
            found |= _make_real(value)
    return found


def _stack(tensors: Sequence[torch.Tensor], dim: object = 0, **options: object) -> torch.Tensor | None:
    """A deferred batch, if these are images of one shape that torch would stack into a plain tensor."""
    each = [untouched(tensor) for tensor in tensors]
    first = next(filter(None, each), None)
    if first is None or first.levels.ndim != 3 or dim != 0 or any(o is not None for o in options.values()):
        return None
    tv = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    if tv and tv._must_return_subclass():
        return None
    batch = Floats(np.empty((len(each), *first.levels.shape), np.uint8), first.steps, first.exact)
    for row, (tensor, floats) in enumerate(zip(tensors, each, strict=True)):
        if floats and floats.steps == first.steps and floats.levels.shape == first.levels.shape:
            _copy(floats.levels, batch.levels[row])
        elif _is_like(tensor, first.levels):
            batch.levels[row], batch.touched[row] = 0, tensor.numpy().copy()
        else:
            return None
    return defer(batch)


def _is_like(tensor: torch.Tensor, levels: Levels) -> bool:
    return is_ordinary(tensor) and tensor.dtype == torch.float32 and tensor.shape == levels.shape


def is_ordinary(tensor: object) -> bool:
    """Whether this is a plain tensor or a torchvision Image, in host memory, that autograd does not follow."""
    tv = sys.modules.get("torchvision.tv_tensors")
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in (torch.Tensor, tv and tv.Image):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return (
            tensor.is_cpu
            and tensor.layout == torch.strided
            and not (tensor.requires_grad or tensor.is_nested)
        )
