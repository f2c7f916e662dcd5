"""The operations that policies pick from, and torchvision's RandAugment and TrivialAugmentWide."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from loader_server.sample.sample import Sample
from loader_server.sample.warp import Matrix, WarpFilter, affine
from loader_server.transforms import tones
from loader_server.transforms.blur import three_boxes
from loader_server.transforms.colour import Toning
from loader_server.transforms.transform import Conversion, Draws, Fill, WarpInterpolation, keeps_black, pick

MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
OPERATIONS = ("Identity", *MOVES, *BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")
"""Those of RandAugment and TrivialAugmentWide."""

_TONES: dict[str, Callable[[tones.Array, float], tones.Array]] = {
    "Brightness": tones.brightness,
    "Color": tones.saturation,
    "Contrast": tones.contrast,
    "Sharpness": tones.sharpness,
    "Posterize": tones.posterize,
    "Solarize": tones.solarize,
    "SolarizeAdd": tones.solarize_add,
    "AutoContrast": lambda pixels, _: tones.autocontrast(pixels),
    "Equalize": lambda pixels, _: tones.equalize(pixels),
    "Invert": lambda pixels, _: tones.invert(pixels),
    "Desaturate": tones.saturation,
    "GaussianBlur": lambda pixels, sigma: three_boxes(pixels, (sigma, sigma)),
}


class Policy(Toning):
    def operate(
        self, sample: Sample, name: str, amount: float, kind: WarpFilter, fill: tuple[float, ...]
    ) -> None:
        """`amount` is a slope, pixels, degrees, or the argument of the function in `tones`."""
        if name in MOVES:
            sample.warp(_matrix(name, amount, *sample.size), *sample.size, kind, fill)
        elif name != "Identity":
            self.tone(sample, _TONES[name], amount)


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix:
    if name == "Rotate":
        return affine((width / 2, height / 2), -amount)
    x, y = (amount, 0.0) if name.endswith("X") else (0.0, amount)
    return np.array([[1, -x, 0], [-y, 1, 0]] if name.startswith("Shear") else [[1, 0, x], [0, 1, y]], float)


class _Strongest(NamedTuple):
    shear: float
    degrees: float
    blend: float
    bits_lost: int
    shift_pixels: float = 0
    shift_share: float = 0


class TorchvisionPolicy(Policy):
    strongest: ClassVar = _Strongest(shear=0.3, degrees=30, blend=0.9, bits_lost=4, shift_share=150 / 331)

    interpolation: WarpInterpolation = "nearest"
    fill: Fill = (0,)

    def commutes(self, conversion: Conversion) -> bool:
        return super().commutes(conversion) and keeps_black(self.fill, conversion)

    def apply(self, sample: Sample, name: str, strength: float, sign: float) -> None:
        """`strength` runs from 0 to 1, and `sign` is a draw."""
        most, signed = self.strongest, -strength if sign < 0.5 else strength
        if name in BLENDS:
            amount = 1 + signed * most.blend
        elif name == "Posterize":
            amount = round(8 - strength * most.bits_lost)
        elif name == "Solarize":
            amount = round(255 * (1 - strength), 6)
        elif name.startswith("Translate"):
            amount = int(signed * (most.shift_pixels + most.shift_share * sample.size[name.endswith("X")]))
        else:
            amount = signed * (most.degrees if name == "Rotate" else most.shear)
        self.operate(sample, name, amount, self.interpolation, self.fill)


class RandAugment(TorchvisionPolicy):
    first_argument = "num_ops"

    num_ops: int = Field(2, ge=0, le=100)
    magnitude: int = Field(9, ge=0)
    num_magnitude_bins: int = Field(31, ge=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude should be below num_magnitude_bins ({self.num_magnitude_bins}).")
        return self

    @property
    def draws(self) -> int:
        return 2 * self.num_ops

    def __call__(self, sample: Sample, draws: Draws) -> None:
        strength = self.magnitude / (self.num_magnitude_bins - 1)
        for first in range(0, len(draws), 2):
            self.apply(sample, pick(draws[first], OPERATIONS), strength, draws[first + 1])


class TrivialAugmentWide(TorchvisionPolicy):
    first_argument = "num_magnitude_bins"
    fixed_draws = 3
    strongest = _Strongest(shear=0.99, degrees=135, blend=0.99, bits_lost=6, shift_pixels=32)

    num_magnitude_bins: int = Field(31, ge=2)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        strength = int(draws[2] * self.num_magnitude_bins) / (self.num_magnitude_bins - 1)
        self.apply(sample, pick(draws[0], OPERATIONS), strength, draws[1])
