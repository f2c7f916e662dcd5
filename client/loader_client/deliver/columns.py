"""A run's bytes as a tree of arrays."""

import functools
from collections import namedtuple
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loader_client.deliver.placement import numpy_dtype
from loader_protocol.codec import ProtocolError, unpack_layout
from loader_protocol.samples import Layout, Plain, Run

BRANCHES = ("tuple", "list", "dict", "namedtuple", "each")


class Column(NamedTuple):
    """One node of a layout, over the samples of a run."""

    layout: Layout
    length: int
    data: Any
    """A leaf's array or list, with a row for each sample. It is a view of the received frame."""
    children: list["Column"]


def read_run(run: Run) -> Column:
    try:
        return _read(unpack_layout(run.layout), run.count, iter(run.arrays), iter(run.values))
    except (StopIteration, ValueError) as error:
        raise ProtocolError(f"a run does not fit its layout: {error}") from None


def _read(layout: Layout, count: int, arrays: Iterator[memoryview], values: Iterator[list[Plain]]) -> Column:
    data: Any = None
    if layout.kind == "value":
        data = next(values)
    elif layout.kind not in BRANCHES:
        data = np.frombuffer(next(arrays), numpy_dtype(layout.dtype)).reshape(count, *layout.shape)
    return Column(layout, count, data, [_read(child, count, arrays, values) for child in layout.children])


def branch(layout: Layout, items: list[Any]) -> Any:
    """The container that a branch stands for."""
    if layout.kind == "dict":
        return dict(zip(layout.keys, items, strict=True))
    if layout.kind == "namedtuple":
        return _named_tuple(layout.name, layout.keys)(*items)
    if layout.kind == "each":
        return items[0]
    return tuple(items) if layout.kind == "tuple" else items


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A look-alike of the user's class: nothing that a server names is ever imported."""

    def reduce(self: tuple[Any, ...]) -> object:
        return _rebuild, (name, fields, tuple(self))

    base = namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def _rebuild(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*items)
