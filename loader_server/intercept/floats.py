"""A float32 tensor that holds uint8 pixels until something touches it. If nothing does, the trainer converts them.

A `DeferredTensor` has no storage. At its first use the object itself turns into the tensor that it stood for, so
aliases, in-place edits and errors are torch's own.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.utils.dlpack
from numpy.typing import NDArray

from loader_client.deliver.floats import rebuild_batch, rebuild_image
from loader_client.deliver.lookalikes import stack_keeps_tv_tensors
from loader_protocol.samples import Finish, Step
from loader_server.intercept.patching import Function, divert, rebind
from loader_server.intercept.session import current
from loader_server.sample.field import split_planes

Levels = NDArray[np.uint8]

CAN_DEFER = hasattr(torch.Tensor, "_make_wrapper_subclass") and all(
    hasattr(torch._C, name) for name in ("_swap_tensor_impl", "_set_throw_on_mutable_data_ptr")
)
"""None is public. `torch.utils.swap_tensors` is, but it refuses a tensor that has a weak reference."""

new_levels: Callable[..., Any] = functools.partial(np.empty, dtype=np.uint8)
"""Gives the memory that a batch is stacked in. A DataLoader's worker makes it give part of its slab."""


_CPU = torch.device("cpu")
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
    """An image or a batch, channels first, with any strides. Nobody ever writes to them."""
    steps: tuple[Step, ...]
    interleaved: bool = False
    """Whether the floats of an image have their channels last in memory. If not, they are contiguous."""
    exact: bool = field(default_factory=lambda: current.optimize != "auto")
    touched: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """The rows of a batch that had other values when it was stacked."""
    made: torch.Tensor | None = None

    @property
    def finish(self) -> Finish:
        # Without Normalize it may be a mask, whose classes the trainer gets back by multiplying and truncating.
        return _finish(self.steps, self.exact or len(self.steps) == 1)

    @property
    def strides(self) -> tuple[int, ...] | None:
        channels, _, width = self.levels.shape[-3:]
        return (1, width * channels, channels) if self.interleaved else None

    def make(self) -> torch.Tensor:
        if self.made is None:
            levels = self.levels if self.interleaved else _planar(self.levels)
            made = torch.from_numpy(np.require(levels, requirements="W")).to(torch.float32)
            for step in self.steps:
                values = torch.tensor(step.values, dtype=torch.float32, device="cpu").view(-1, 1, 1)
                if self.interleaved:  # A whole row, since torch is slow to broadcast three numbers.
                    values = torch.empty_like(made[:, :1]).copy_(values)
                getattr(made, f"{step.operation}_")(values)
            for row, touched in self.touched.items():
                made[row] = torch.from_numpy(touched)
            self.made = made
        return self.made


class _Alike(type(torch.Tensor)):  # type: ignore[misc]
    """Makes a class equal to the one that it stands for, since torchvision looks up `type(image)` in dicts."""

    kind: type[torch.Tensor]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.kind

    def __hash__(cls) -> int:
        return hash(cls.kind)


class DeferredTensor(torch.Tensor, metaclass=_Alike):
    kind = torch.Tensor
    _floats: Floats | None = None
    """None in a real tensor that was given this class, as in `real.as_subclass(type(deferred))`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and (batch := _stack(*args, **kwargs)) is not None:
            return batch
        alone = untouched(args[0]) if len(args) == 1 and not kwargs and _is_plain(args[0]) else None
        if alone and func is torch.Tensor.float:
            return args[0]
        if alone and func is torch.Tensor.contiguous:
            return defer(replace(alone, interleaved=False)) if alone.interleaved else args[0]
        if func not in _METADATA and make_real([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what passes by `__torch_function__`, such as `torch.tensor` and TorchScript."""

        def real(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [real(item) for item in value]
            return _real_alias(value) if isinstance(value, DeferredTensor) else value

        return func(*real(args), **{name: real(value) for name, value in (kwargs or {}).items()})

    def as_subclass(self, cls: Any) -> Any:
        kind = cls.kind if isinstance(cls, _Alike) else cls
        if (floats := untouched(self)) and kind in _ordinary_kinds():
            return defer(floats, kind)
        make_real([self])
        return self.as_subclass(kind)


def install() -> None:
    from torch.utils.data._utils import collate

    divert(collate.collate_tensor_fn, _collate)
    rebind(torch.utils.dlpack, "to_dlpack", _to_dlpack)


def defer(floats: Floats, kind: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
    if not CAN_DEFER:
        return floats.make().as_subclass(kind)
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        _deferred(kind), floats.levels.shape, floats.strides, dtype=torch.float32, device=_CPU
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # C code would get a null pointer.
    tensor._floats = floats
    return tensor  # type: ignore[no-any-return]


def untouched(value: object) -> Floats | None:
    """The values of a deferred tensor, if its floats have not been made."""
    floats = value._floats if isinstance(value, DeferredTensor) else None
    return floats if floats and floats.made is None else None


def make_real(values: Iterable[object]) -> bool:
    """Turn the deferred tensors among these into real ones, and say whether there were any."""
    found = False
    for value in values:
        if isinstance(value, DeferredTensor):
            torch._C._swap_tensor_impl(value, _real_alias(value))
            vars(value).pop("_floats", None)
            value.__class__, found = value.kind, True  # type: ignore[assignment]
        elif isinstance(value, list | tuple):
            found |= make_real(value)
    return found


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a plain tensor or a torchvision Image, in host memory, that autograd does not follow."""
    if type(tensor) not in _ordinary_kinds():
        return False
    with torch._C.DisableTorchFunctionSubclass():
        strided = tensor.is_cpu and tensor.layout == torch.strided
        return bool(strided and not (tensor.requires_grad or tensor.is_nested))


def for_wire(tensor: torch.Tensor) -> tuple[Levels, Finish] | None:
    """The uint8 form of a plain tensor that has one. An untouched Image stays, and others are made real."""
    floats = untouched(tensor)
    if floats is None or floats.touched:
        make_real([tensor])
        return None
    return (floats.levels, floats.finish) if _is_plain(tensor) else None


def reduce_deferred(value: object) -> Any:
    """For a pickler's `reducer_override`. The result is NotImplemented unless `value` can travel as uint8."""
    if not isinstance(value, DeferredTensor):
        return NotImplemented
    floats = untouched(value)
    if floats is None or len(vars(value)) > 1:  # Attributes of the user's need torch's own pickling.
        make_real([value])
        return NotImplemented
    if value.kind is not torch.Tensor:
        return value.kind, (defer(floats),)
    if floats.levels.ndim == 3:
        return rebuild_image, (_planar(floats.levels), floats.finish, floats.interleaved)
    parts: list[NDArray[Any]] = []
    start = 0
    for row, values in floats.touched.items():
        parts += floats.levels[start:row], values[None]
        start = row + 1
    parts = [part for part in (*parts, floats.levels[start:]) if len(part)]
    return rebuild_batch, (parts, [floats.finish if part.dtype == np.uint8 else None for part in parts])


def _collate(original: Function, batch: Sequence[Any], **options: Any) -> Any:
    """In a worker, torch would make the floats in shared memory."""
    return torch.stack(list(batch)) if any(map(untouched, batch)) else original(batch, **options)


def _to_dlpack(original: Function, *args: Any, **kwargs: Any) -> Any:
    """It reads the tensor's memory without asking the tensor."""
    make_real([*args, *kwargs.values()])
    return original(*args, **kwargs)


def _stack(tensors: Sequence[torch.Tensor], dim: object = 0, **options: object) -> torch.Tensor | None:
    """A deferred batch, if these have one shape and torch would stack them into a plain tensor."""
    each = [floats if floats and not floats.touched else None for floats in map(untouched, tensors)]
    first = next(filter(None, each), None)
    if first is None or type(dim) is not int or dim or any(o is not None for o in options.values()):
        return None
    if {type(tensor) for tensor in tensors} != {torch.Tensor} and stack_keeps_tv_tensors():
        return None
    shape = first.levels.shape
    batch = Floats(new_levels((len(each), *shape)), first.steps, exact=first.exact)
    for row, (tensor, floats) in enumerate(zip(tensors, each, strict=True)):
        if floats and floats.steps == first.steps and floats.levels.shape == shape:
            _copy(floats.levels, batch.levels[row])
        elif is_ordinary(tensor) and tensor.dtype == torch.float32 and tensor.shape == shape:
            batch.touched[row] = tensor.numpy().copy()
        else:
            return None
    return defer(batch)


def _real_alias(tensor: DeferredTensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        source = tensor._floats.make() if tensor._floats else tensor
        alias = torch.empty(0, dtype=source.dtype, device=source.device)
        return alias.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _is_plain(tensor: object) -> bool:
    return type(tensor) is DeferredTensor and untouched(tensor) is not None


def _ordinary_kinds() -> tuple[type[torch.Tensor], ...]:
    tv = sys.modules.get("torchvision.tv_tensors")
    return (torch.Tensor, tv.Image) if tv else (torch.Tensor,)


@functools.cache
def _deferred(kind: type[torch.Tensor]) -> Any:
    if kind is torch.Tensor:
        return DeferredTensor
    return _Alike(kind.__name__, (DeferredTensor, kind), {"kind": kind, "__module__": kind.__module__})


def _planar(levels: Levels) -> Levels:
    if levels.flags.c_contiguous:
        return levels
    planes = np.empty(levels.shape, np.uint8)
    _copy(levels, planes)
    return planes


def _copy(levels: Levels, planes: Levels) -> None:
    split_planes(levels.swapaxes(-3, -2).swapaxes(-2, -1), planes)


@functools.lru_cache(maxsize=64)
def _finish(steps: tuple[Step, ...], exact: bool) -> Finish:
    """One scale and shift is the quickest for the trainer, and differs from the steps in the last bits."""
    scale, shift = np.ones(1), np.zeros(1)
    for step in steps:
        operation = getattr(np, step.operation)
        shift = operation(shift, step.values)
        scale = scale * np.ones_like(shift) if step.operation == "add" else operation(scale, step.values)
    return Finish("float32", tuple(scale.tolist()), tuple(shift.tolist()), steps=steps if exact else ())
