"""Writes a chunk's samples, column by column, straight into the memory that the front sends from."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import Pixels
from loader_server.pipeline.flatten import Flat, Outline, flatten, packed_layout
from loader_server.pipeline.leaves import Finished, Stacked
from loader_server.pool.orders import Failure, PackedRun

Array = NDArray[Any] | Finished

_ALIGNMENT = 64
"""A slab is a whole number of these."""


class Packer:
    def __init__(self, slab: memoryview) -> None:
        self.runs: list[PackedRun | Failure] = []
        self.used = 0
        """Bytes of the slab."""
        self.size = 0
        """Bytes that a slab for all of it would have needed."""
        self._slab = slab

    def pack(self, samples: Iterable[Flat | Failure] | Stacked) -> None:
        if isinstance(samples, Stacked):
            self._pack_stacked(samples)
            return
        for outline, group in groupby(samples, lambda s: s.outline if isinstance(s, Flat) else None):
            if outline is None:
                self.runs += cast(Iterator[Failure], group)
            else:
                self._pack_alike(outline, cast(Iterator[Flat], group))

    def _pack_alike(self, outline: Outline, samples: Iterator[Flat]) -> None:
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
            if isinstance(column[0], np.ndarray) and not column[0].ndim:  # Numbers are quicker all at once.
                column = (np.array(column),)
            arrays.append(self._write_column(column))
        columns = [list(column) for column in zip(*values, strict=True)]
        self.runs.append(
            PackedRun(len(values), packed_layout(outline), arrays if has_arrays else [], columns)
        )

    def _pack_stacked(self, stacked: Stacked) -> None:
        count, height, width, channels = stacked.images.shape
        image, labels = Finished(stacked.images[0], stacked.finish), stacked.labels
        outline = flatten(image if labels is None else (image, labels[0])).outline
        planes = np.empty((channels, count * height, width), np.uint8)
        _split(stacked.images.reshape(-1, width, channels), planes)
        columns = [planes.reshape(channels, count, height, width).swapaxes(0, 1), labels]
        arrays = [self._write_column([column]) for column in columns if column is not None]
        self.runs.append(PackedRun(count, packed_layout(outline), arrays, []))

    def _write_column(self, arrays: Iterable[Array]) -> slice | bytearray:
        """Write arrays end to end, in the slab if they fit."""
        start = stop = self.used
        overflow = None
        for array in arrays:
            source = array.pixels if isinstance(array, Finished) else array
            shape = (source.shape[2], *source.shape[:2]) if isinstance(array, Finished) else source.shape
            if overflow is None and stop + source.nbytes > len(self._slab):
                overflow = bytearray(self._slab[start:stop])
            if overflow is None:
                out = np.ndarray(shape, source.dtype, self._slab, stop)
            else:
                out = np.empty(shape, source.dtype)
            if isinstance(array, Finished):
                _split(source, out)
            else:
                out[...] = source
            if overflow is not None:
                overflow += out.tobytes()
            stop += source.nbytes
        padding = -stop % _ALIGNMENT
        self.size += stop + padding - start
        if overflow is not None:
            return overflow
        self.used = stop + padding
        return slice(start, stop)


def _split(pixels: Pixels, planes: Pixels) -> None:
    if pixels.shape[2] == 1 or not pixels.size:
        planes[...] = pixels.transpose(2, 0, 1)
    else:
        cv2.split(pixels, list(planes))
