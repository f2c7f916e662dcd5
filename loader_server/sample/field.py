"""The parts of a sample. Each type of field says how it follows a change of geometry."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from loader_server.sample.reader import Region
from loader_server.sample.resample import Filter
from loader_server.sample.warp import Matrix, WarpFilter

Sides = tuple[int, int, int, int]
"""Left, top, right and bottom."""
Colour = tuple[float, ...]
"""One value for all channels, or one for each."""


class Field(ABC):
    """Immutable, since the pixel cache keeps them: each method returns a new one.

    A field that has no place in the image, such as text or a number, stays as it is. `kind`, `antialias` and
    `fill` concern only images.
    """

    __slots__ = ()

    def crop(self, region: Region) -> Self:
        return self

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        return self

    def flip(self, horizontal: bool) -> Self:
        return self

    def pad(self, sides: Sides, mode: str, fill: Colour = (0,)) -> Self:
        """`mode` is a mode of `numpy.pad`."""
        return self

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        """Move onto a canvas of this size."""
        return self

    @abstractmethod
    def output(self) -> object:
        """What the trainer gets."""


@dataclass(slots=True)
class Value(Field):
    """Text, a number, or anything else that no transform looks at."""

    value: Any

    def output(self) -> object:
        return self.value


class Opaque(Value):
    """What an external transform returned in place of an image. Only such transforms take it."""

    __slots__ = ()


class Annotation(Field):
    """A field that marks places in the image, and so must also go through external transforms."""

    fill = 0
    """What masks hold where the image was padded."""

    @abstractmethod
    def to_torchvision(self) -> Any:
        """As tv_tensors, to go beside the image through a torchvision v2 transform."""

    @abstractmethod
    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        """The way back, for an image that now has this size."""
