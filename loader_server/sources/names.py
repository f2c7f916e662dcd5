"""Many strings in two buffers."""

import os
from array import array

import xxhash


class Names:
    """A list of Python strings would be copied into every loader as their reference counts change."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])

    def append(self, name: str) -> None:
        self._text += os.fsencode(name)
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[index] : self._ends[index + 1]]))

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._text) + xxhash.xxh3_64_hexdigest(self._ends)
