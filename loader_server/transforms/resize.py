"""The transforms that resize."""

import math
from typing import Self

from pydantic import model_validator

from loader_server.config.fields import OneOrMore
from loader_server.sample.reader import Region
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import (
    Draws,
    Interpolation,
    PositiveRange,
    Range,
    Side,
    Size,
    Sizes,
    Transform,
    Zooms,
    between,
    pick,
)

_TRIES = 10


class _Resizing(Transform):
    first_argument = "size"
    ignores_values = True

    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def _resize(self, sample: Sample, height: int, width: int) -> None:
        sample.resize(max(1, height), max(1, width), self.interpolation, self.antialias is not False)


class Resize(_Resizing):
    size: Sizes | None
    max_size: Side | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size is None and self.max_size is None:
            raise ValueError("give size or max_size.")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError("max_size needs a size that is one number, and smaller than it.")
        return self

    def __call__(self, sample: Sample, draws: Draws) -> None:
        self._resize(sample, *self._target(*sample.size))

    def _target(self, height: int, width: int) -> tuple[int, int]:
        if self.size and len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = sorted((height, width))
        if self.size:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size and (long > self.max_size or not self.size):
            short, long = int(self.max_size * short / long), self.max_size
        return (long, short) if width <= height else (short, long)


class ResizeToCover(_Resizing):
    """The smallest resize that keeps the aspect ratio, and leaves room for a crop of `size`."""

    size: Size

    def __call__(self, sample: Sample, draws: Draws) -> None:
        height, width = sample.size
        scale = max(self.size[0] / height, self.size[1] / width)
        self._resize(sample, round(height * scale), round(width * scale))


class ScaleJitter(_Resizing):
    first_argument = "target_size"

    target_size: Size
    """Width and height, as torchvision uses it."""
    scale_range: Zooms = (0.1, 2.0)

    @property
    def draws(self) -> int:
        return int(self.scale_range[0] < self.scale_range[1])

    def __call__(self, sample: Sample, draws: Draws) -> None:
        height, width = sample.size
        scale = min(self.target_size[1] / height, self.target_size[0] / width)
        scale *= between(draws[0] if draws else 0, *self.scale_range)
        self._resize(sample, int(height * scale), int(width * scale))


class RandomShortestSize(_Resizing):
    first_argument = "min_size"

    min_size: OneOrMore[Side]
    max_size: Side | None = None

    @property
    def draws(self) -> int:
        return int(len(self.min_size) > 1)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        height, width = sample.size
        scale = pick(draws[0] if draws else 0, self.min_size) / min(height, width)
        scale = min(scale, (self.max_size or math.inf) / max(height, width))
        self._resize(sample, int(height * scale), int(width * scale))


class RandomResizedCrop(_Resizing):
    fixed_draws = 2 + 2 * _TRIES

    size: Size
    scale: Range = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.crop(self.window(*sample.size, draws))
        self._resize(sample, *self.size)

    def window(self, height: int, width: int, draws: Draws) -> Region:
        narrowest, widest = self.ratio
        for attempt in range(2, len(draws), 2):
            area = height * width * max(0, between(draws[attempt], *self.scale))
            aspect = narrowest * (widest / narrowest) ** draws[attempt + 1]
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return (
                    int(draws[0] * (height - rows + 1)),
                    int(draws[1] * (width - columns + 1)),
                    rows,
                    columns,
                )
        rows = max(1, round(width / narrowest)) if width / height < narrowest else height
        columns = max(1, round(height * widest)) if width / height > widest else width
        return (height - rows) // 2, (width - columns) // 2, rows, columns
