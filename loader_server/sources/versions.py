"""A 128-bit hash of each sample's `file_version`, looked up at most once a pass by all workers together."""

import struct

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sources.base import Source

_MAX_PASS_COUNT = 1 << 40
_UNKNOWN = bytes(16)


class FileVersions:
    """A version is two words. Both are 0 for a sample that has none, or whose files cannot be found."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._table = shared_zeros((source.size, 3), np.uint64)
        """The version, and its words XOR the pass count. A torn row gives an impossible count, so no lock."""

    def last_seen(self, indices: NDArray[np.int64]) -> NDArray[np.uint64]:
        return self._table[indices, :2]

    def current(self, indices: NDArray[np.int64], pass_count: int) -> NDArray[np.uint64]:
        """They show every change from before the count reached `pass_count`. A remote file may cost a request."""
        rows = self._table[indices]
        seen = rows[:, 0] ^ rows[:, 1] ^ rows[:, 2]
        old = (seen <= pass_count) | (seen >= _MAX_PASS_COUNT)
        self._source.refresh(due := indices[old].tolist(), pass_count)
        if due:
            rows[old, :2] = fresh = np.frombuffer(b"".join(map(self._look_up, due)), np.uint64).reshape(-1, 2)
            rows[old, 2] = fresh[:, 0] ^ fresh[:, 1] ^ np.uint64(pass_count + 1)
            self._table[due] = rows[old]
        return rows[:, :2]

    def before_read(self, index: int) -> tuple[int, int]:
        """It is no newer than what the read will give, and costs no request."""
        low, high = struct.unpack("QQ", self._look_up(index))
        self._table[index] = low, high, low ^ high
        return low, high

    def _look_up(self, index: int) -> bytes:
        try:
            version = self._source.file_version(index)
        except OSError:
            return _UNKNOWN
        return xxhash.xxh3_128_digest(version) if version else _UNKNOWN
