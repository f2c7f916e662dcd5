"""Writes a chunk's samples, column by column, straight into the memory that the server sends from."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from loader_server.pipeline.flatten import Flat, Stacked, TreeSpec, packed_layout
from loader_server.pipeline.results import Failure, PackedRun
from loader_server.sample.field import Planes, split_planes

Array = NDArray[Any] | Planes

_ALIGNMENT = 64
"""A slab is a whole number of these."""
_SMALL = 2048
"""Up to these bytes, another copy costs less than a view of the slab for each array."""


class Packer:
    def __init__(self, slab: memoryview) -> None:
        self.runs: list[PackedRun | Failure] = []
        self.used = 0
        """Bytes of the slab."""
        self.size = 0
        """Bytes that all of it takes, in the slab or not."""
        self._slab = slab

    def pack(self, samples: Iterable[Flat | Failure] | Stacked) -> None:
        if isinstance(samples, Stacked):
            arrays = [self._write_column([column]) for column in samples.arrays]
            self.runs.append(PackedRun(samples.samples, packed_layout(samples.tree_spec), arrays, []))
            return
        for tree_spec, group in groupby(samples, lambda s: s.tree_spec if isinstance(s, Flat) else None):
            if tree_spec is None:
                failures = list(cast(Iterator[Failure], group))
                self.runs += failures
                self.size += sum(sys.getsizeof(failure.message) for failure in failures)
            else:
                self._pack_alike(tree_spec, cast(Iterator[Flat], group))

    def _pack_alike(self, tree_spec: TreeSpec, samples: Iterator[Flat]) -> None:
        """The first column, mostly the image, is written as each sample is made, while it is in the cache."""
        others: list[list[Array]] = []
        values = []
        has_arrays = False

        def first_column() -> Iterator[Array]:
            nonlocal has_arrays
            for sample in samples:
                has_arrays = bool(sample.arrays)
                others.append(sample.arrays[1:])
                values.append(sample.values)
                yield from sample.arrays[:1]

        arrays = [self._write_column(first_column())]
        for column in zip(*others, strict=True):
            if Planes not in map(type, column) and column[0].nbytes <= _SMALL:
                column = (np.array(column),)
            arrays.append(self._write_column(column))
        columns = [list(column) for column in zip(*values, strict=True)]
        layout = packed_layout(tree_spec)
        self.size += len(layout) + sum(sum(map(sys.getsizeof, column)) for column in columns)
        self.runs.append(PackedRun(len(values), layout, arrays if has_arrays else [], columns))

    def _write_column(self, arrays: Iterable[Array]) -> slice | bytearray:
        """Write arrays end to end, in the slab if they fit."""
        start = stop = self.used
        overflow = None
        for array in arrays:
            source = array.pixels if isinstance(array, Planes) else array
            size = source.nbytes
            if size <= _SMALL and source is array and overflow is None and stop + size <= len(self._slab):
                self._slab[stop : stop + size] = source.tobytes()
                stop += size
                continue
            shape = source.shape
            if isinstance(array, Planes):
                shape = (*shape[:-3], shape[-1], *shape[-3:-1])
            if overflow is None and stop + size > len(self._slab):
                overflow = bytearray(self._slab[start:stop])
            if overflow is None:
                out = np.ndarray(shape, source.dtype, self._slab, stop)
            else:
                out = np.empty(shape, source.dtype)
            if isinstance(array, Planes):
                split_planes(source, out)
            else:
                out[...] = source
            if overflow is not None:
                overflow += out.tobytes()
            stop += size
        padding = -stop % _ALIGNMENT
        self.size += stop + padding - start
        if overflow is not None:
            return overflow
        self.used = stop + padding
        return slice(start, stop)
