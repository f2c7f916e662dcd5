"""RandomErasing. After a transform that makes floats, the client does the erasing, so the wire stays uint8."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator

from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import (
    Channels,
    Conversion,
    Draws,
    PositiveRange,
    Probability,
    Range,
    Transform,
    between,
    check_channels,
    keeps_black,
)

_TRIES = 10

Rectangle = tuple[int, int, int, int, int]
"""Top, left, height, width, and a seed for the noise. All are 0 where nothing is erased."""


class RandomErasing(Transform):
    fixed_draws = 4 + 2 * _TRIES

    p: Probability = 0.5
    scale: Range = (0.02, 0.33)
    ratio: PositiveRange = (0.3, 3.3)
    value: Annotated[
        Literal["random"] | Channels, BeforeValidator(lambda value: "random" if value is None else value)
    ] = (0.0,)
    inplace: bool = False

    @property
    def fill(self) -> tuple[float, ...]:
        return () if self.value == "random" else self.value

    def __call__(self, sample: Sample, draws: Draws) -> None:
        top, left, height, width, seed = self.rectangle(*sample.size, draws)

        def erased(image: LazyImage) -> LazyImage:
            pixels = image.pixels().copy()
            region = pixels[top : top + height, left : left + width]
            check_channels("RandomErasing", len(self.fill), pixels.shape[2])
            if self.fill:
                row = np.tile(self.fill if image.is_float else np.clip(self.fill, 0, 255), (width, 1))
                region[...] = np.broadcast_to(row, region.shape[1:]).astype(pixels.dtype, order="C")
            elif image.is_float:
                region[...] = np.random.default_rng(seed).standard_normal(region.shape, np.float32)
            else:
                region[...] = np.random.default_rng(seed).integers(0, 256, region.shape, np.uint8)
            return image.with_pixels(pixels)

        if height:
            sample.map_images(erased)

    def commutes(self, conversion: Conversion) -> bool:
        return bool(self.fill) and keeps_black(self.fill, conversion)

    def rectangle(self, height: int, width: int, draws: Draws) -> Rectangle:
        for attempt in range(4, len(draws) if draws[0] < self.p else 0, 2):
            area = height * width * max(0, between(draws[attempt], *self.scale))
            aspect = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws[attempt + 1]
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = int(draws[1] * (height - rows + 1)), int(draws[2] * (width - columns + 1))
                return top, left, rows, columns, int(draws[3] * 2**31)
        return 0, 0, 0, 0, 0
