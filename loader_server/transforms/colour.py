"""The transforms that change colours."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PlainValidator, TypeAdapter, ValidationError

from loader_server.errors import ServerError
from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample
from loader_server.transforms import tones
from loader_server.transforms.transform import (
    Conversion,
    Draws,
    Occasional,
    Probability,
    Transform,
    between,
    pick,
)

_ORDERS = list(itertools.permutations(range(4)))
_CHANNEL_ORDERS = list(itertools.permutations(range(3)))
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_AMOUNT: TypeAdapter[float | tuple[float, float]] = TypeAdapter(_Finite | tuple[_Finite, _Finite])
_SLACK = 0.5
"""Noise or a sharp filter takes floats a little past 0 to 1. Normalize takes them much further."""


def _around(neutral: float, least: float, most: float) -> PlainValidator:
    def check(value: object) -> tuple[float, float] | None:
        try:
            amount = _AMOUNT.validate_python(0 if value is None else value)
        except ValidationError:
            raise ValueError(f"should be a number or [least, most], not {value!r:.80}.") from None
        low, high = amount if isinstance(amount, tuple) else (max(least, neutral - amount), neutral + amount)
        if not least <= low <= high <= most:
            raise ValueError(f"should give a rising range within {least} to {most}, not {value!r}.")
        return None if low == high == neutral else (float(low), float(high))

    return PlainValidator(check)


Factor = Annotated[tuple[float, float] | None, _around(1, 0, np.inf)]
Hue = Annotated[tuple[float, float] | None, _around(0, -0.5, 0.5)]


class Toning(Transform):
    """A transform that needs to know black from white. Floats from 0 to 1 pass through it as uint8."""

    def commutes(self, conversion: Conversion) -> bool:
        if not conversion.is_unit:
            raise self._out_of_range()
        return True

    def tone(self, sample: Sample, change: Callable[..., tones.Array], *amount: float) -> None:
        def toned(image: LazyImage) -> LazyImage:
            pixels: tones.Array = image.pixels()
            if not image.is_float:
                return image.with_pixels(change(pixels, *amount))
            if pixels.min() < -_SLACK or pixels.max() > 1 + _SLACK:
                raise self._out_of_range()
            levels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
            return image.with_pixels(change(levels, *amount) / np.float32(255))

        sample.map_images(toned)

    def _out_of_range(self) -> ServerError:
        return ServerError(
            f"has floats that do not run from 0 to 1 at {type(self).__name__}, which would clip them. "
            "Move it before the transform that makes or normalises the floats."
        )


class ColorJitter(Toning):
    fixed_draws = 5

    brightness: Factor = None
    contrast: Factor = None
    saturation: Factor = None
    hue: Hue = None

    def __call__(self, sample: Sample, draws: Draws) -> None:
        self._jitter(sample, pick(draws[4], _ORDERS), draws)

    def _jitter(self, sample: Sample, order: Iterable[int], draws: Draws) -> None:
        changes = (tones.brightness, tones.contrast, tones.saturation, tones.hue)
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        for which in order:
            if limits := ranges[which]:
                self.tone(sample, changes[which], between(draws[which], *limits))


class RandomPhotometricDistort(ColorJitter):
    fixed_draws = 11

    brightness: Factor = (0.875, 1.125)
    contrast: Factor = (0.5, 1.5)
    saturation: Factor = (0.5, 1.5)
    hue: Hue = (-0.05, 0.05)
    p: Probability = 0.5

    def __call__(self, sample: Sample, draws: Draws) -> None:
        order = (0, 1, 2, 3) if draws[8] < 0.5 else (0, 2, 3, 1)  # Contrast comes second or last.
        self._jitter(sample, (which for which in order if draws[4 + which] < self.p), draws)
        if draws[9] < self.p:
            self.tone(sample, tones.permute, *pick(draws[10], _CHANNEL_ORDERS))


class _OccasionalTone(Toning):
    p: Probability = 0.5

    @property
    def draws(self) -> int:
        return int(0 < self.p < 1)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if (draws[0] if draws else 0) < self.p:
            self.tone(sample, self._change)

    @abstractmethod
    def _change(self, pixels: tones.Array) -> tones.Array: ...


class RandomAutocontrast(_OccasionalTone):
    def _change(self, pixels: tones.Array) -> tones.Array:
        return tones.autocontrast(pixels)


class RandomEqualize(_OccasionalTone):
    def _change(self, pixels: tones.Array) -> tones.Array:
        return tones.equalize(pixels)


class RandomPosterize(_OccasionalTone):
    first_argument = "bits"

    bits: int = Field(ge=0, le=8)

    def _change(self, pixels: tones.Array) -> tones.Array:
        return tones.posterize(pixels, self.bits)


class RandomAdjustSharpness(_OccasionalTone):
    first_argument = "sharpness_factor"

    sharpness_factor: float = Field(ge=0)

    def _change(self, pixels: tones.Array) -> tones.Array:
        return tones.sharpness(pixels, self.sharpness_factor)


class Grayscale(Transform):
    num_output_channels: Literal[1, 3] = 1

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.map_pixels(lambda pixels: tones.grey(pixels, self.num_output_channels))

    def commutes(self, conversion: Conversion) -> bool:
        return not conversion.normalized


class RandomGrayscale(Occasional):
    p: Probability = 0.1

    def apply(self, sample: Sample) -> None:
        sample.map_pixels(lambda pixels: tones.grey(pixels, pixels.shape[2]))

    def commutes(self, conversion: Conversion) -> bool:
        return not conversion.normalized


class RandomSolarize(Transform):
    fixed_draws = 1

    threshold: float = Field(ge=0, le=256)
    p: Probability = 0.5

    def __call__(self, sample: Sample, draws: Draws) -> None:
        floats = sample.image.is_float
        if self.threshold > 1 if floats else 0 < self.threshold < 1:
            raise ServerError(
                f"has pixels from 0 to {1 if floats else 255} at RandomSolarize, whose threshold is "
                f"{self.threshold:g}. {'Divide' if floats else 'Multiply'} that by 255."
            )
        if draws[0] < self.p and floats:
            sample.map_pixels(lambda pixels: np.where(pixels < self.threshold, pixels, 1 - pixels))
        elif draws[0] < self.p:
            sample.map_pixels(lambda pixels: tones.solarize(pixels, self.threshold))
