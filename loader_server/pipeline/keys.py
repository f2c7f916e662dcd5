"""Which samples a chunk holds, and the random numbers that belong to each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loader_protocol.hashing import Words, stream, uniform, word


@dataclass(frozen=True)
class Keys:
    seed: int
    epoch: int
    positions: NDArray[np.int64]
    indices: NDArray[np.int64]
    pass_count: int = 0
    """It rises whenever a trainer connects or starts an epoch. Files are then looked at again."""
    known_bad: frozenset[int] = frozenset()
    will_recur: bool = True
    """Whether the samples are likely to be wanted again, and so are worth keeping in memory."""
    params: str = ""
    """As `read_params` gives them."""

    def seeds(self) -> Words:
        """One word for each sample, from which all its randomness follows."""
        return stream(stream(word("sample", self.seed, self.epoch), self.positions), self.indices)

    def draws(self, count: int) -> NDArray[np.float64]:
        return uniform(stream(self.seeds()[:, None], np.arange(count)))
