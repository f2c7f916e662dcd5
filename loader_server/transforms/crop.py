"""Pad, CenterCrop and RandomCrop."""

from typing import Annotated, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from loader_server.errors import ServerError
from loader_server.sample.field import Sides
from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import (
    MAX_SIDE,
    Conversion,
    Draws,
    Fill,
    Size,
    Transform,
    keeps_black,
    listed,
)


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
    if min(sides) < 0 or min(fill) < 0:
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


class CenterCrop(Transform):
    size: Size

    def __call__(self, sample: Sample, draws: Draws) -> None:
        rows, columns = self.size
        down, across = max(0, rows - sample.size[0]), max(0, columns - sample.size[1])
        sample.pad((across // 2, down // 2, (across + 1) // 2, (down + 1) // 2))
        height, width = sample.size
        sample.crop((round((height - rows) / 2), round((width - columns) / 2), rows, columns))

    def commutes(self, conversion: Conversion) -> bool:
        return keeps_black((0,), conversion)


class RandomCrop(Transform):
    fixed_draws = 2
    stackable = True

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: Fill = (0,)
    padding_mode: PaddingMode = "constant"

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.pad(self._sides(*sample.size), self.fill, self.padding_mode)
        (height, width), (rows, columns) = sample.size, self.size
        if height < rows or width < columns:
            raise ServerError(
                f"is {width} x {height} at RandomCrop, which cuts {columns} x {rows}. "
                "Resize it first, or set pad_if_needed: true."
            )
        sample.crop(
            (int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns)
        )

    def commutes(self, conversion: Conversion) -> bool:
        fills = (self.padding or self.pad_if_needed) and self.padding_mode == "constant"
        return not fills or keeps_black(self.fill, conversion)

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        padded = pad_stack(images, self._sides(*images.shape[1:3]), self.fill, self.padding_mode)
        if padded is None or padded.shape[1] < self.size[0] or padded.shape[2] < self.size[1]:
            return None
        windows = sliding_window_view(padded, (1, *self.size, padded.shape[3]))[:, :, :, 0, 0]
        top, left = (draws * windows.shape[1:3]).astype(np.intp).T
        crops: Pixels = windows[np.arange(len(windows)), top, left]
        return crops

    def _sides(self, height: int, width: int) -> Sides:
        left, top, right, bottom = sides_of(self.padding or (0, 0, 0, 0))
        if not self.pad_if_needed:
            return left, top, right, bottom
        down, across = (
            max(0, self.size[0] - height - top - bottom),
            max(0, self.size[1] - width - left - right),
        )
        return left + across, top + down, right + across, bottom + down
