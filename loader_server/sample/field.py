"""Whatever must follow an image's geometry: masks and boxes."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loader_server.sample.reader import Region

Sides = tuple[int, int, int, int]
"""Left, top, right and bottom."""


class Field(ABC):
    """Immutable and picklable, since the memory cache keeps them. Each method returns new ones."""

    fill = 0
    """What masks hold where the image was padded."""

    @abstractmethod
    def crop(self, window: Region) -> Self: ...

    @abstractmethod
    def resize(self, height: int, width: int) -> Self: ...

    @abstractmethod
    def flip(self, horizontal: bool) -> Self: ...

    @abstractmethod
    def pad(self, sides: Sides, mode: str) -> Self:
        """`mode` is a mode of `numpy.pad`."""

    @abstractmethod
    def warp(self, matrix: NDArray[np.float64], height: int, width: int) -> Self:
        """Move onto a canvas of this size by a 2 x 3 matrix from old (x, y, 1) to new (x, y).

        Coordinates are continuous: the first pixel covers 0 to 1.
        """

    @abstractmethod
    def to_torchvision(self) -> Any:
        """As tv_tensors, to go beside the image through a torchvision v2 transform."""

    @abstractmethod
    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        """The way back, for an image that now has this size."""
