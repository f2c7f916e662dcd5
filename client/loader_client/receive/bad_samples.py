"""Counts bad samples against those that the trainer uses, which may be few of the dataset's."""

import math

import numpy as np

from loader_client.order import Indices
from loader_protocol.messages import DatasetInfo


class BadSamples:
    def __init__(self) -> None:
        self._indices: set[int] = set()
        self._in_use = np.zeros(0, bool)
        """Marks the samples of every order that has held a bad one."""
        self._order: Indices | None = None
        self._population = 0

    def __bool__(self) -> bool:
        return bool(self._indices)

    def add(self, indices: Indices) -> None:
        self._indices.update(indices.tolist())

    def mended(self, indices: Indices) -> None:
        self._indices.difference_update(indices.tolist())

    def excess(self, order: Indices, info: DatasetInfo) -> str:
        """Says so if there are more than `max_bad` allows."""
        if order is not self._order:
            if not len(self._in_use):
                self._in_use = np.zeros(info.size, bool)
            self._in_use[order], self._order = True, order
            self._population = int(self._in_use.sum())
        allowed = math.ceil(info.max_bad * self._population)
        if len(self._indices) <= allowed:
            return ""
        self._indices = {index for index in self._indices if 0 <= index < info.size and self._in_use[index]}
        if len(self._indices) <= allowed:
            return ""
        return (
            f"That makes {len(self._indices):,} bad samples of {self._population:,}, more than max_bad "
            f"({info.max_bad:g}) allows. `loader-server check` lists them."
        )
