"""GaussianBlur, and the two ways in which libraries compute it."""

import math
from collections.abc import Sequence
from typing import Annotated

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator

from loader_server.sample.sample import Sample
from loader_server.transforms.tones import Array
from loader_server.transforms.transform import (
    Draws,
    PositiveRange,
    Size,
    Transform,
    between,
    listed,
)

_REACH = 3.3
"""Sigmas. All that lies further out weighs a thousandth, a quarter of a level."""
_TIE = -1e-4
"""With a round radius many sums end in a half, which Pillow's truncated weights mostly take down."""


def _odd(sides: tuple[int, ...]) -> tuple[int, ...]:
    if not all(side % 2 for side in sides):
        raise ValueError(f"should be odd, not {sides[0] if len(set(sides)) == 1 else list(sides)}.")
    return sides


def _pair(value: object) -> object:
    values = listed(value)
    return [*values, *values] if len(values) == 1 else values


def _kernel(size: int, sigma: float) -> NDArray[np.float32]:
    radius = min(size // 2, math.ceil(_REACH * sigma - 0.25))
    return np.asarray(cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F), np.float32)


def gaussian(pixels: Array, sizes: Sequence[int], sigmas: Sequence[float]) -> Array:
    """As torchvision blurs. Sizes and sigmas are across, then down."""
    across, down = map(_kernel, sizes, sigmas)
    return cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REFLECT_101)


def _box(sigma: float) -> NDArray[np.float32]:
    """A box with a third of the variance. Its two ends count only in part."""
    variance = sigma**2 / 3
    reach = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    weights = np.ones(2 * reach + 3, np.float32)
    weights[[0, -1]] = (
        (2 * reach + 1) * (variance - reach * (reach + 1) / 3) / ((reach + 1) ** 2 - variance) / 2
    )
    return weights / weights.sum()  # type: ignore[no-any-return]


def three_boxes(pixels: Array, sigmas: Sequence[float]) -> Array:
    """As Pillow blurs. Each of its six passes rounds and repeats the edge, so they cannot be joined."""
    across, down = map(_box, sigmas)
    same = np.ones(1, np.float32)
    for kernels in [(across, same)] * 3 + [(same, down)] * 3:
        pixels = cv2.sepFilter2D(pixels, -1, *kernels, delta=_TIE, borderType=cv2.BORDER_REPLICATE)
    return pixels


class GaussianBlur(Transform):
    ignores_values = True

    kernel_size: Annotated[Size, AfterValidator(_odd)]
    """Width and height, in that order."""
    sigma: Annotated[PositiveRange, BeforeValidator(_pair)] = (0.1, 2.0)

    @property
    def draws(self) -> int:
        return int(self.sigma[0] < self.sigma[1])

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sigma = between(draws[0] if draws else 0, *self.sigma)
        sample.map_pixels(lambda pixels: gaussian(pixels, self.kernel_size, (sigma, sigma)))
