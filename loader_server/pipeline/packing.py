"""Writes a chunk's samples, column by column, straight into the memory that the front sends from."""

import math
from itertools import groupby
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.decode.photo import Pixels
from loader_server.pipeline.flatten import Flat, flatten, packed_layout
from loader_server.pipeline.leaves import Finished, Stacked
from loader_server.pool.orders import Failure, PackedRun

_ALIGNMENT = 64


class Packer:
    def __init__(self, slab: memoryview) -> None:
        self.runs: list[PackedRun | Failure] = []
        self.used = 0
        """Bytes of the slab."""
        self.size = 0
        """Bytes that a slab for all of it would have needed."""
        self._slab = slab

    def pack(self, samples: list[Flat | Failure] | Stacked) -> None:
        if isinstance(samples, Stacked):
            self._pack_stacked(samples)
            return
        for _, group in groupby(samples, lambda s: s.outline if isinstance(s, Flat) else object()):
            alike = list(group)
            if isinstance(alike[0], Failure):
                self.runs.append(alike[0])
            else:
                self._pack_alike([sample for sample in alike if isinstance(sample, Flat)])

    def _pack_alike(self, samples: list[Flat]) -> None:
        values = [list(column) for column in zip(*(sample.values for sample in samples), strict=True)]
        run = PackedRun(len(samples), packed_layout(samples[0].outline), [], values)
        for column in zip(*(sample.arrays for sample in samples), strict=True):
            first = column[0]
            if isinstance(first, Finished):
                height, width, channels = first.pixels.shape
                out = self._allocate(run, (channels, height, width), first.pixels.dtype)
                for planes, image in zip(out, column, strict=True):
                    _split(image.pixels, planes)
            else:
                out = self._allocate(run, first.shape, first.dtype)
                for row, array in enumerate(column):
                    out[row] = array
        self.runs.append(run)

    def _pack_stacked(self, stacked: Stacked) -> None:
        count, height, width, channels = stacked.images.shape
        image, labels = Finished(stacked.images[0], stacked.finish), stacked.labels
        outline = flatten(image if labels is None else (image, labels[0])).outline
        run = PackedRun(count, packed_layout(outline), [], [])
        planes = np.empty((channels, count * height, width), np.uint8)
        _split(stacked.images.reshape(-1, width, channels), planes)
        out = self._allocate(run, (channels, height, width), planes.dtype)
        out[...] = planes.reshape(channels, count, height, width).swapaxes(0, 1)
        if labels is not None:
            self._allocate(run, labels.shape[1:], labels.dtype)[...] = labels
        self.runs.append(run)

    def _allocate(self, run: PackedRun, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        shape = (run.samples, *shape)
        size = math.prod(shape) * dtype.itemsize
        padded = size + -size % _ALIGNMENT
        self.size += padded
        memory: memoryview | bytearray
        if self.used + padded <= len(self._slab):
            run.arrays.append(slice(self.used, self.used + size))
            memory = self._slab[self.used : self.used + size]
            self.used += padded
        else:
            run.arrays.append(memory := bytearray(size))
        return np.ndarray(shape, dtype, memory)


def _split(pixels: Pixels, planes: Pixels) -> None:
    if pixels.shape[2] == 1 or not pixels.size:
        planes[...] = pixels.transpose(2, 0, 1)
    else:
        cv2.split(pixels, list(planes))
