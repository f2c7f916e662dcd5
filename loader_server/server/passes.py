"""Tells a single unshuffled pass, as in inference, from work that will want its pixels again."""

from collections import Counter
from itertools import pairwise

from loader_server.workers.messages import INDEX_BITS, INDEX_MASK

_TELLING = 8
"""So many shuffled samples hardly ever come in order."""


class Passes:
    """Once anything is shuffled this is training, so validation will recur too."""

    def __init__(self) -> None:
        self._training = False
        self._computed = Counter[str]()
        self._latest: dict[str, tuple[int, int]] = {}

    def will_recur(self, dataset: str, size: int, epoch: int, keys: list[int]) -> bool:
        """For each chunk that is computed."""
        if self._training:
            return True
        samples = [(key >> INDEX_BITS, key & INDEX_MASK) for key in keys]
        before = self._latest.get(dataset, samples[0])
        self._training = any((b[0] - a[0]) * (b[1] - a[1]) < 0 for a, b in pairwise([before, *samples]))
        again = self._computed[dataset] >= size
        self._latest[dataset] = samples[-1]
        self._computed[dataset] += len(keys)
        in_order = len(samples) >= _TELLING or all(position == index for position, index in samples)
        return self._training or again or epoch > 0 or not in_order
