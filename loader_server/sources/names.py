"""Many strings in a few buffers."""

import os
from array import array
from collections.abc import Iterable, Iterator

import xxhash

_MOST_FOLDERS = 1 << 16


class Names:
    """A list of Python strings would be copied into every worker as their reference counts change.

    What comes before a name's last slash is kept once, however many names share it.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        self._folder_of = array("H")
        self._folders, self._numbers = [""], {"": 0}
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        folder = name[: name.rfind("/") + 1]
        if folder not in self._numbers and len(self._folders) < _MOST_FOLDERS:
            self._numbers[folder] = len(self._folders)
            self._folders.append(folder)
        number = self._numbers.get(folder, 0)
        self._folder_of.append(number)
        self._text += (name[len(folder) :] if number else name).encode(errors="surrogatepass")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._folder_of)

    def __getitem__(self, index: int) -> str:
        rest = self._text[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")
        return self._folders[self._folder_of[index]] + rest

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def digest(self) -> str:
        parts = (self._text, self._ends, self._folder_of, os.fsencode("\0".join(self._folders)))
        return "".join(xxhash.xxh3_64_hexdigest(part) for part in parts)
