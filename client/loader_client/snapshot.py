"""What a sampler holds, so that a draw can be taken back, or only its shuffling of the sampler's own lists."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from loader_client.samplers import DEEPEST, is_sampler

_FEW = 256


class Snapshot:
    """It follows attributes, dicts, lists of lists and wrapped samplers, and stays out of datasets."""

    def __init__(self, sampler: object) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        """Each container, with a shallow copy of it."""
        self._visit(getattr(sampler, "__dict__", None), 0)

    def restore(self) -> None:
        for container, before in self._copies.values():
            if isinstance(container, dict):
                for key in container.keys() - before.keys():
                    del container[key]
                container.update(before)
            elif not _same(container, before):
                container[:] = before

    def is_shuffled(self) -> bool:
        return any(self._shuffles())

    def unshuffle(self) -> None:
        for container, place, before in list(self._shuffles()):
            container[place] = before

    def _shuffles(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each list that holds what it held in another order, or has been replaced by such a one."""
        for container, before in self._copies.values():
            if isinstance(container, dict):
                yield from (
                    (container, k, old) for k, old in before.items() if _reordered(container.get(k), old)
                )
            elif _reordered(container, before):
                yield container, slice(None), before

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._copies or depth > DEEPEST:
            return
        if isinstance(value, dict | list):
            self._copies[id(value)] = value, value.copy()
            items = value.values() if isinstance(value, dict) else value
            first = next(iter(items), None)
            # Any other long one may be the dataset itself.
            if len(value) <= _FEW or _is_indices(first) or is_sampler(first):
                for item in items:
                    self._visit(item, depth + 1)
        elif _is_indices(value):
            self._copies[id(value)] = (
                value,
                value.clone() if isinstance(value, torch.Tensor) else value.copy(),
            )
        elif is_sampler(value):
            self._visit(getattr(value, "__dict__", None), depth + 1)


def _is_indices(value: Any) -> bool:
    """Or weights, or batches of indices. Other arrays may be the data."""
    if not isinstance(value, np.ndarray | torch.Tensor):
        return isinstance(value, list)
    return value.ndim == 1 or (value.ndim == 2 and value.dtype in (np.int64, torch.int64))


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, list):
        return list(map(id, now)) == list(map(id, before))
    return bool(_array(now).tobytes() == _array(before).tobytes())


def _reordered(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before) or not _is_indices(now) or _same(now, before):
        return False
    if isinstance(now, list):
        return sorted(map(id, now)) == sorted(map(id, before))
    now, before = _array(now), _array(before)
    return now.dtype.kind in "iu" and np.array_equal(np.sort(now, None), np.sort(before, None))


def _array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
