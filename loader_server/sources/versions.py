"""The version of each sample's files as a number, looked up at most once a visit by all workers together."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sources.base import ImageSource

_MAX_PASS_COUNT = 1 << 40


class FileVersions:
    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self._table = shared_zeros((source.size, 2), np.uint64)
        """The version, and that XOR the visit. No lock is needed: a torn pair gives an impossible visit."""

    def current(self, indices: NDArray[np.int64], pass_count: int) -> NDArray[np.uint64]:
        """For samples of which something is kept. They show every change from before this visit."""
        rows = self._table[indices]
        versions: NDArray[np.uint64] = rows[:, 0]
        seen = versions ^ rows[:, 1]
        old = (seen <= pass_count) | (seen >= _MAX_PASS_COUNT)
        self._source.refresh(due := indices[old].tolist(), pass_count)
        if due:
            versions[old] = fresh = np.array([self.before_read(index) for index in due], np.uint64)
            self._table[due] = np.stack([fresh, fresh ^ np.uint64(pass_count + 1)], 1)
        return versions

    def before_read(self, index: int) -> int:
        """It is no newer than what the read will give. 0 for a sample whose files cannot be found."""
        try:
            return xxhash.xxh3_64_intdigest(self._source.file_version(index)) | 1
        except OSError:
            return 0
