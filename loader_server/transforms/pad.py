"""Pad."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from loader_server.sample.field import Sides
from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.conversion import Conversion
from loader_server.transforms.transform import MAX_SIDE, Draws, Fill, Transform, keeps_black, listed


def _four_sides(padding: tuple[int, ...]) -> tuple[int, ...]:
    if len(padding) not in (1, 2, 4):
        raise ValueError(f"should be 1, 2 or 4 numbers, not {len(padding)}.")
    return (padding * 4)[:4]


Padding = Annotated[
    tuple[Annotated[int, Field(ge=-MAX_SIDE, le=MAX_SIDE)], ...],
    BeforeValidator(listed),
    AfterValidator(_four_sides),
]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


def sides_of(padding: tuple[int, ...]) -> Sides:
    left, top, right, bottom = padding
    return left, top, right, bottom


def pad_stack(images: Pixels, sides: Sides, fill: tuple[float, ...], mode: PaddingMode) -> Pixels | None:
    if min(sides) < 0:
        return None
    if not any(sides):
        return images
    left, top, right, bottom = sides
    if mode != "constant":
        return np.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)), mode)
    count, height, width, channels = images.shape
    padded = np.empty((count, top + height + bottom, left + width + right, channels), np.uint8)
    padded[:] = np.full(padded.shape[1:], np.rint(fill * 3)[:channels], np.uint8)
    padded[:, top : top + height, left : left + width] = images
    return padded


class Pad(Transform):
    stackable = True

    padding: Padding
    fill: Fill = (0,)
    padding_mode: PaddingMode = "constant"

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.pad(sides_of(self.padding), self.fill, self.padding_mode)

    def commutes(self, conversion: Conversion) -> bool:
        return self.padding_mode != "constant" or keeps_black(self.fill, conversion)

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        return pad_stack(images, sides_of(self.padding), self.fill, self.padding_mode)
