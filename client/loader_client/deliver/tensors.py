"""Replacing the tensors in whatever a `collate_fn` returned, with every class kept."""

import copy
import operator
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch

_OPAQUE = (
    *(str, bytes, bytearray, memoryview, range, int, float, types.NoneType, np.ndarray),
    *(type, types.ModuleType, types.FunctionType, torch.nn.Module),  # A batch only refers to these.
)


def map_tensors(
    batch: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    method: str = "",
    call: Callable[[Any], Any] = lambda method: method(),
) -> Any:
    """`batch` with `change` applied to each tensor. What holds a changed tensor is copied, not edited.

    An object whose class has `method` knows best what to do, so that method is given to `call` instead.
    """
    seen: dict[int, tuple[Any, Any]] = {}  # The original is held, so that its id stays its own.

    def visit(value: Any) -> Any:
        if isinstance(value, _OPAQUE):
            return value
        if id(value) not in seen:
            seen[id(value)] = value, value  # Ends a cycle.
            seen[id(value)] = value, convert(value)
        return seen[id(value)][1]

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _like(value, change(value))
        if hasattr(type(value), method):
            result = call(getattr(value, method))
            value = value if result is None else result
            if not isinstance(value, Mapping):  # BatchEncoding's `to` skips the tensors in nested lists.
                return value
        parts = _parts(value)
        changed = {key: new for key, part in parts.items() if (new := visit(part)) is not part}
        return _replace(value, parts, changed) if changed else value

    try:
        return visit(batch)
    finally:
        seen.clear()  # The closures form a cycle, which would hold the batch until the next collection.


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Most operations on a tv_tensor give a plain tensor."""
    if type(new) is not type(old) and type(new) is torch.Tensor and not isinstance(old, torch.nn.Parameter):
        new = new.as_subclass(type(old))
        vars(new).update(vars(old))
    return new


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence):
        return dict(enumerate(value))
    state: Any = object.__getstate__(value)  # None, the attributes, or those and the slots.
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def _replace(value: Any, parts: Mapping[Any, Any], changed: dict[Any, Any]) -> Any:
    """Containers are rebuilt by the rules of torch's `pin_memory`."""
    is_container = isinstance(value, Mapping | Sequence)
    if not is_container or isinstance(value, MutableMapping | MutableSequence):
        clone = copy.copy(value)
        assign: Any = operator.setitem if is_container else object.__setattr__  # A dataclass may be frozen.
        for key, part in changed.items():
            assign(clone, key, part)
        return clone
    merged = {**parts, **changed}
    plain = merged if isinstance(value, Mapping) else list(merged.values())
    kind: Any = type(value)
    try:
        return kind(*plain) if hasattr(value, "_fields") else kind(plain)
    except TypeError:
        return plain
