"""A run's bytes as a tree of arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import numpy as np

from loader_client.deliver.placement import numpy_dtype
from loader_protocol.codec import ProtocolError, unpack_layout
from loader_protocol.samples import Branch, Layout, Plain, Run, Wrapper

BRANCHES = frozenset(get_args(Branch))
WRAPPERS = frozenset(get_args(Wrapper))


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
