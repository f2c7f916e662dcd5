"""The hashes behind every order and random draw. Changing one changes every run: golden tests pin them."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def digest(*parts: object) -> str:
    """Sixteen hex digits that stand for some JSON-like data."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def word(*parts: object) -> np.uint64:
    """A key for `stream`. Each part counts on its own, so (1, 0) and (0, 1) are unrelated."""
    return np.uint64(int(digest(*parts), 16))


def stream(key: np.uint64 | Words, counters: NDArray[np.integer]) -> Words:
    """Items `counters` of the SplitMix64 sequence that starts at `key`. The two broadcast.

    Under one key, different counters give different words.
    """
    x: Words = (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO + key
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def uniform(words: Words) -> NDArray[np.float64]:
    """Numbers from 0 up to, but not including, 1."""
    return (words >> np.uint64(11)).astype(np.float64) * 2.0**-53
