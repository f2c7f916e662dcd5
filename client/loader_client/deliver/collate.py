"""Runs to a batch, shaped as `default_collate` would shape it, or by the user's `collate_fn`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, get_args

import numpy as np
import torch

from loader_client.deliver.lookalikes import branch, stack_keeps_tv_tensors
from loader_client.deliver.placement import Deferred, Placement, numpy_dtype
from loader_client.errors import LoaderError
from loader_client.order import Indices
from loader_protocol.codec import ProtocolError, unpack_layout
from loader_protocol.samples import Branch, Layout, Plain, Run, Wrapper

_PYTHON_NUMBERS = ("bool", "int64", "float64", "complex128")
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


@dataclass
class Collator:
    name: str
    placement: Placement
    collate_fn: Callable[[list[Any]], Any] | None
    with_index: bool

    def __call__(self, runs: list[Run], indices: Indices) -> Deferred:
        if collate_fn := self.collate_fn:
            samples = samples_of(runs, indices)

            def batch() -> Any:
                return self.placement.move(collate_fn(samples()))
        else:
            batch = self._stack([read_run(run) for run in runs], indices, "sample")
        if not self.with_index:
            return batch
        return lambda: _with_indices(batch(), torch.from_numpy(indices))

    def _stack(self, columns: list[Column], indices: Indices, where: str, zipped: bool = False) -> Deferred:
        layout = columns[0].layout
        if layout.kind == "each":
            return _samples(columns, self.placement)
        if any(column.layout.kind in WRAPPERS for column in columns):
            return self._stack_wrapped(columns, indices, where, zipped)
        for column in columns:
            if column.layout is not layout and _signature(column.layout) != _signature(layout):
                self._refuse(columns, column, indices, where)
        if layout.kind == "value":
            values = [value for column in columns for value in column.data]
            return lambda: tuple(values) if zipped else values  # As `default_collate` leaves them.
        if layout.kind not in BRANCHES:
            finishes = [column.layout.finish for column in columns]
            if any(finish != layout.finish for finish in finishes):
                return self.placement.stack_mixed([column.data for column in columns], finishes)
            dtype = layout.dtype
            if any(column.layout.dtype != dtype for column in columns):
                dtype = np.result_type(*(column.data for column in columns)).name  # type: ignore[assignment]
            erased = np.concatenate([c.children[0].data for c in columns]) if layout.children else None
            return self.placement.stack([column.data for column in columns], dtype, layout.finish, erased)
        items, zipped = [], layout.kind not in ("dict", "dataclass")
        for number, key in enumerate(layout.keys or range(len(layout.children))):
            children = [_child(column, layout, number) for column in columns]
            items.append(self._stack(children, indices, f"{where}[{key!r}]", zipped))
        if layout.kind == "tuple":
            return lambda: [item() for item in items]
        return lambda: branch(layout, [item() for item in items])

    def _stack_wrapped(self, columns: list[Column], indices: Indices, where: str, zipped: bool) -> Deferred:
        """Paths and text enums are listed as they are. Numbers and tensors are stacked as plain ones would be."""
        contents = [column.children[0] if column.layout.kind in WRAPPERS else column for column in columns]
        if all(content.layout.kind == "value" for content in contents):
            listed = _samples(columns, self.placement)
            return lambda: tuple(listed()) if zipped else listed()
        stacked = self._stack(contents, indices, where)
        if any(column.layout.kind != "tv_tensor" for column in columns):
            return stacked

        def typed() -> Any:
            if not stack_keeps_tv_tensors():
                return stacked()
            kinds = [(c.layout.name, row) for c in columns for row in _rows(c.children[1], self.placement)()]
            for index, kind in zip(indices, kinds, strict=True):
                if kind != kinds[0]:
                    raise LoaderError(
                        f"{self.name}: the samples of a batch differ. {where} is {kinds[0]} at index "
                        f"{indices[0]}, and {kind} at index {index}. Make them alike, or pass collate_fn=."
                    )
            return branch(columns[0].layout, [stacked(), kinds[0][1]])

        return typed

    def _refuse(self, columns: list[Column], odd: Column, indices: Indices, where: str) -> NoReturn:
        number = next(number for number, column in enumerate(columns) if column is odd)
        other = indices[sum(column.length for column in columns[:number])]
        raise LoaderError(
            f"{self.name}: the samples of a batch differ. {where} is {_describe(columns[0].layout)} at index "
            f"{indices[0]}, and {_describe(odd.layout)} at index {other}. Give them one size (Resize to a "
            "height and width, or a crop), or pass collate_fn=."
        )


def samples_of(runs: list[Run], indices: Indices) -> Deferred:
    """A plain list of the samples."""
    host = Placement(torch.device("cpu"), pin_memory=False, channels_last=False)
    return _samples([read_run(run) for run in runs], host)


def _samples(columns: list[Column], placement: Placement) -> Deferred:
    parts = [_rows(column, placement) for column in columns]
    return lambda: [sample for part in parts for sample in part()]


def _rows(column: Column, placement: Placement) -> Deferred:
    """Each sample on its own, with memory of its own."""
    layout = column.layout
    if layout.kind in BRANCHES:
        items = [_rows(child, placement) for child in column.children]

        def build() -> list[Any]:
            made = [item() for item in items]
            return [branch(layout, [rows[row] for rows in made]) for row in range(column.length)]

        return build
    if layout.kind == "tensor":
        tensors = []
        for row in range(column.length):
            erased = column.children[0].data[row : row + 1] if column.children else None
            tensors.append(placement.stack([column.data[row : row + 1]], layout.dtype, layout.finish, erased))
        return lambda: [tensor()[0] for tensor in tensors]
    if layout.kind == "ndarray":
        rows = [np.array(row) for row in column.data]
    elif layout.kind == "number" and layout.dtype in _PYTHON_NUMBERS:
        rows = column.data.tolist()
    else:  # A float32 stays NumPy's, or `default_collate` in a `collate_fn` would widen it.
        rows = list(column.data)
    return lambda: rows


def _child(column: Column, first: Layout, number: int) -> Column:
    """The child that matches child `number` of the first sample. Dicts may list their keys in any order."""
    return column.children[column.layout.keys.index(first.keys[number]) if first.keys else number]


def _signature(layout: Layout) -> object:
    """What samples must share to be stacked."""
    if layout.kind in BRANCHES:
        return len(layout.children), set(layout.keys)
    finish = layout.finish
    mixes = finish and finish.dtype == "float32" and not finish.erase
    return layout.kind == "value", layout.shape, None if mixes else finish, layout.dtype == "bfloat16"


def _describe(layout: Layout) -> str:
    if layout.kind in BRANCHES:
        return f"a {layout.kind} of {list(layout.keys) or len(layout.children)}"
    return "text or None" if layout.kind == "value" else f"{layout.dtype} of shape {list(layout.shape)}"


def _with_indices(batch: Any, indices: torch.Tensor) -> Any:
    if isinstance(batch, dict) and "index" not in batch:
        batch = copy.copy(batch)
        batch["index"] = indices
        return batch
    return [*batch, indices] if isinstance(batch, list | tuple) else [batch, indices]
