"""The classes of a sample's parts. Nothing that a server names is ever imported.

A few well-known classes are taken from fixed tables. The user's own are imitated: same name, same fields.
"""

import collections
import dataclasses
import enum
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from loader_client.errors import LoaderError
from loader_protocol.codec import ProtocolError
from loader_protocol.samples import DEFAULT_FACTORIES, TV_TENSORS, Layout

_DICTS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    **{
        name: functools.partial(collections.defaultdict, factory)
        for factory, name in DEFAULT_FACTORIES.items()
    },
}
_PATHS = {kind.__name__: kind for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def branch(layout: Layout, items: list[Any]) -> Any:
    """The object that a branch stands for."""
    match layout.kind:
        case "tuple":
            return tuple(items)
        case "dict":
            plain = dict(zip(layout.keys, items, strict=True))
            return _DICTS[layout.name](plain) if layout.name in _DICTS else plain
        case "namedtuple":
            return _named_tuple(layout.name, layout.keys)(*items)
        case "dataclass":
            return _dataclass(layout.name, layout.keys)(*items)
        case "each":
            return items[0]
        case "path":
            return _PATHS.get(layout.name, pathlib.Path)(items[0])
        case "enum":
            return _member(layout.name, *items)
        case "tv_tensor":
            return _tv_tensor(layout.name, *items)
    return items


def stack_keeps_tv_tensors() -> bool:
    """`torch.stack`, and so a DataLoader, gives plain tensors unless `set_return_type("TVTensor")` is on."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if tv_tensors is None:
        return False
    return isinstance(
        torch.stack([torch.empty(0, device="cpu").as_subclass(tv_tensors.Mask)]), tv_tensors.Mask
    )


def _tv_tensor(name: str, tensor: torch.Tensor, metadata: dict[str, Any]) -> torch.Tensor:
    if name not in TV_TENSORS or not metadata.keys() <= set(TV_TENSORS[name]):
        raise ProtocolError(f"malformed layout: {name!r:.40} with {list(metadata)!r:.80} is no tv_tensor")
    try:
        from torchvision import tv_tensors

        # Not the constructors: they add dimensions, and refuse a batch of boxes.
        result: torch.Tensor = tensor.as_subclass(getattr(tv_tensors, name))
        for key, value in metadata.items():
            setattr(result, key, tv_tensors.BoundingBoxFormat[value] if key == "format" else value)
    except (ImportError, AttributeError, KeyError) as error:
        raise LoaderError(
            f"A sample holds a tv_tensors.{name}, which this trainer cannot make ({error!r}). "
            "Install the release of torchvision that the server has."
        ) from None
    return result


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: tuple[Any, ...]) -> object:
        return _rebuild, (name, fields, tuple(self))

    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def _rebuild(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*items)


@functools.lru_cache(maxsize=256)
def _dataclass(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: object) -> object:
        return _blank, (name, fields), vars(self)

    # `make_dataclass` compiles code with these names, after it has refused all that are not identifiers.
    return dataclasses.make_dataclass(name, fields, namespace={"__reduce__": reduce})


def _blank(name: str, fields: tuple[str, ...]) -> Any:
    return object.__new__(_dataclass(name, fields))


@functools.lru_cache(maxsize=4096, typed=True)
def _member(name: str, value: Any, member: str) -> Any:
    """A member that equals the user's, since both equal their value."""
    kind: Any = enum.ReprEnum(name, {member: value}, type=type(value), module=__name__)  # type: ignore[call-arg]
    kind.__reduce_ex__ = lambda self, protocol: (_member, (name, value, member))
    return kind(value)
