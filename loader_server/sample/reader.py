"""An image whose pixels can be had a window at a time."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height x width x channels. Possibly a view of a cache, so never written to."""
Region = tuple[int, int, int, int]
"""Top, left, height and width."""

SHRINKS = (1, 2, 4, 8)


class Turn(NamedTuple):
    """What an EXIF orientation does to stored pixels, in this order."""

    transpose: bool
    flip_rows: bool
    flip_columns: bool


TURNS = {
    1: Turn(False, False, False),
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}


def shrunk(length: int, shrink: int) -> int:
    return -(-length // shrink)


def cut(pixels: Pixels, window: Region) -> Pixels:
    top, left, height, width = window
    return pixels[top : top + height, left : left + width]


class ImageReader(ABC):
    """Every implementation gives the same bytes for the same file, window and shrink."""

    height: int
    width: int
    scalable = False
    """Whether `read` takes a shrink above 1."""
    orientation = 1
    """The EXIF orientation that has been applied."""

    @abstractmethod
    def read(self, window: Region, shrink: int = 1) -> Pixels:
        """A window of the upright image, in the coordinates of that image made `shrink` times smaller."""

    def whole(self, shrink: int = 1) -> Pixels:
        return self.read((0, 0, shrunk(self.height, shrink), shrunk(self.width, shrink)), shrink)

    @property
    def decodes_in_place(self) -> bool:
        """Whether the image has three channels, and `whole_into` saves a copy."""
        return False

    def whole_into(self, out: Pixels, shrink: int) -> None:
        out[...] = self.whole(shrink)


class Decoded(ImageReader):
    def __init__(self, pixels: Pixels) -> None:
        self.height, self.width = pixels.shape[:2]
        self._pixels = pixels

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        return cut(self._pixels, window)


class DecodedOnce(ImageReader):
    """Serves several windows from one decode."""

    def __init__(self, reader: ImageReader) -> None:
        self.height, self.width = reader.height, reader.width
        self.scalable, self.orientation = reader.scalable, reader.orientation
        self._reader = reader
        self._levels: dict[int, Pixels] = {}

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        if shrink not in self._levels:
            self._levels[shrink] = self._reader.whole(shrink)
        return cut(self._levels[shrink], window)
