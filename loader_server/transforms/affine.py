"""RandomRotation, RandomAffine and RandomPerspective."""

import math
from typing import Annotated, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator

from loader_server.sample.sample import Sample
from loader_server.sample.warp import affine, corners_moved
from loader_server.transforms.transform import (
    Draws,
    Filling,
    PositiveRange,
    Probability,
    Range,
    WarpInterpolation,
    between,
)


def _either_way(value: object) -> object:
    if not isinstance(value, int | float | str):
        return value
    if float(value) < 0:
        raise ValueError(f"should be 0 or more, or [least, most], not {value}.")
    return [-float(value), float(value)]


Degrees = Annotated[Range, BeforeValidator(_either_way)]
Shear = Annotated[tuple[Annotated[float, Field(gt=-90, lt=90)], ...], BeforeValidator(_either_way)]


class _Warping(Filling):
    first_argument = "degrees"

    degrees: Degrees
    interpolation: WarpInterpolation = "nearest"
    center: tuple[float, float] | None = None

    def _center(self, sample: Sample) -> tuple[float, float]:
        return self.center or (sample.size[1] / 2, sample.size[0] / 2)


class RandomRotation(_Warping):
    fixed_draws = 1

    expand: bool = False

    def __call__(self, sample: Sample, draws: Draws) -> None:
        angle = between(draws[0], *self.degrees)
        matrix = affine(self._center(sample), -angle)
        height, width = sample.size
        if self.expand and angle % 90 == 0 and not self.center:
            height, width = (width, height) if angle % 180 else (height, width)
        elif self.expand:  # Pillow sizes the canvas by the opposite turn.
            whole = np.array([[0.0, 0.0, width, height]])
            left, top, right, bottom = corners_moved(whole, affine(self._center(sample), angle))[0].round(9)
            height, width = math.ceil(bottom) - math.floor(top), math.ceil(right) - math.floor(left)
        matrix[:, 2] += (width - sample.size[1]) / 2, (height - sample.size[0]) / 2
        sample.warp(matrix, height, width, self.interpolation, self.fill)


class RandomAffine(_Warping):
    fixed_draws = 6

    translate: tuple[Probability, Probability] | None = None
    scale: PositiveRange | None = None
    shear: Shear | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shear is not None and len(self.shear) not in (2, 4):
            raise ValueError(f"shear should be 1, 2 or 4 numbers, not {len(self.shear)}.")
        return self

    def __call__(self, sample: Sample, draws: Draws) -> None:
        height, width = sample.size
        across, down = self.translate or (0, 0)
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        matrix = affine(
            self._center(sample),
            between(draws[0], *self.degrees),
            (round((2 * draws[1] - 1) * across * width), round((2 * draws[2] - 1) * down * height)),
            between(draws[3], *self.scale or (1, 1)),
            (between(draws[4], shear[0], shear[1]), between(draws[5], shear[2], shear[3])),
        )
        sample.warp(matrix, height, width, self.interpolation, self.fill)


class RandomPerspective(Filling):
    first_argument = "distortion_scale"
    fixed_draws = 9

    distortion_scale: Probability = 0.5
    p: Probability = 0.5
    interpolation: WarpInterpolation = "bilinear"

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if draws[0] >= self.p:
            return
        before, after = self.corners(*sample.size, draws[1:])
        # Any other shape has no area, or would send a part of the image through infinity.
        if cv2.isContourConvex(after):
            matrix = np.asarray(cv2.getPerspectiveTransform(before, after), np.float64)
            sample.warp(matrix, *sample.size, self.interpolation, self.fill)

    def corners(
        self, height: int, width: int, draws: Draws
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The image's, clockwise from the top left, and where they go."""
        far = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        choices = [int(self.distortion_scale * (side // 2)) + 1 for side in (width, height)]
        before, inwards = far * (width - 1, height - 1), np.floor(np.reshape(draws, (4, 2)) * choices)
        return before.astype(np.float32), (before + inwards * (1 - 2 * far)).astype(np.float32)
