"""The parts of a sample. Each type of field says how it follows a change of geometry, and what it outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_protocol.samples import Dtype, Finish
from loader_server.errors import BadSample
from loader_server.sample.reader import Pixels, Region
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
    """What an external transform returned in place of an image. Built-in ones take only a list of images."""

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


@dataclass(slots=True)
class Planes:
    """An image that is sent as planes, and converted by the client."""

    pixels: Pixels
    finish: Finish | None = None
    erased: NDArray[np.int32] | None = None


@dataclass(slots=True)
class AsTensor:
    """An array that arrives as a tensor. With `dtype` it travels narrow, and the client widens it."""

    array: NDArray[Any]
    dtype: Dtype | None = None


@dataclass(slots=True)
class Each:
    """A value that is batched as a list with an item for each sample, since its size varies."""

    value: object


def split_planes(pixels: Pixels, planes: Pixels) -> None:
    """From channels last to channels first, for one image or a stack."""
    if pixels.shape[-1] == 1 or pixels.strides[-2] == 1 or not pixels.size:  # They are planes already.
        planes[...] = pixels.swapaxes(-1, -2).swapaxes(-2, -3)
    elif pixels.ndim == 3:
        cv2.split(pixels, list(planes))
    else:  # To OpenCV, each image is one row.
        count, channels = planes.shape[:2]
        cv2.split(
            pixels.reshape(count, -1, channels), list(planes.reshape(count, channels, -1).swapaxes(0, 1))
        )


def check_same_size(image: tuple[int, int], other: tuple[int, int], described: str) -> None:
    """Sizes are height and width. `described` leads up to the other size: "its mask m.png is"."""
    if image == other:
        return
    message = f"is {image[1]} x {image[0]}, but {described} {other[1]} x {other[0]}"
    if image == other[::-1]:
        message += (
            ". One is turned: if the photo has an EXIF orientation, `exif: apply` suits labels drawn on it "
            "upright, and `exif: ignore` labels drawn on it as stored"
        )
    raise BadSample(message)
