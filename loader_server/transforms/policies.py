"""RandAugment and TrivialAugmentWide: operations picked at random from one set of fourteen."""

import math
from typing import ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from loader_server.sample.sample import Sample
from loader_server.sample.warp import Matrix, affine
from loader_server.transforms import tones
from loader_server.transforms.colour import Toning
from loader_server.transforms.transform import Conversion, Draws, Fill, WarpInterpolation, keeps_black

_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = {
    "Brightness": tones.brightness,
    "Color": tones.saturation,
    "Contrast": tones.contrast,
    "Sharpness": tones.sharpness,
}
OPERATIONS = ("Identity", *_MOVES, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")


class _Strongest(NamedTuple):
    shear: float
    degrees: float
    blend: float
    bits_lost: int
    shift_pixels: float = 0
    shift_share: float = 0


class _Policy(Toning):
    strongest: ClassVar[_Strongest]

    num_magnitude_bins: int = Field(31, ge=2)
    interpolation: WarpInterpolation = "nearest"
    fill: Fill = (0,)

    def commutes(self, conversion: Conversion) -> bool:
        return super().commutes(conversion) and keeps_black(self.fill, conversion)

    def operate(self, sample: Sample, which: float, sign: float, magnitude: int) -> None:
        """`which` and `sign` are draws."""
        name = OPERATIONS[int(which * len(OPERATIONS))]
        strength = magnitude / (self.num_magnitude_bins - 1)
        signed = -strength if sign < 0.5 else strength
        if name in _MOVES:
            sample.warp(self._matrix(name, signed, *sample.size), *sample.size, self.interpolation, self.fill)
        elif name in _BLENDS:
            self.tone(sample, _BLENDS[name], 1 + signed * self.strongest.blend)
        elif name == "Posterize":
            self.tone(sample, tones.posterize, round(8 - strength * self.strongest.bits_lost))
        elif name == "Solarize":
            self.tone(sample, tones.solarize, round(255 * (1 - strength), 6))
        elif name != "Identity":
            self.tone(sample, tones.equalize if name == "Equalize" else tones.autocontrast)

    def _matrix(self, name: str, amount: float, height: int, width: int) -> Matrix:
        most = self.strongest
        if name == "Rotate":
            return affine((width / 2, height / 2), -amount * most.degrees)
        across = name.endswith("X")
        if name.startswith("Shear"):
            angle = math.degrees(math.atan(amount * most.shear))
            return affine((0, 0), shear=(angle, 0) if across else (0, angle))
        shift = int(amount * (most.shift_pixels + most.shift_share * (width if across else height)))
        return affine((0, 0), shift=(shift, 0) if across else (0, shift))


class RandAugment(_Policy):
    strongest = _Strongest(shear=0.3, degrees=30, blend=0.9, bits_lost=4, shift_share=150 / 331)
    first_argument = "num_ops"

    num_ops: int = Field(2, ge=0, le=100)
    magnitude: int = Field(9, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude should be below num_magnitude_bins ({self.num_magnitude_bins}).")
        return self

    @property
    def draws(self) -> int:
        return 2 * self.num_ops

    def __call__(self, sample: Sample, draws: Draws) -> None:
        for first in range(0, len(draws), 2):
            self.operate(sample, draws[first], draws[first + 1], self.magnitude)


class TrivialAugmentWide(_Policy):
    fixed_draws = 3
    strongest = _Strongest(shear=0.99, degrees=135, blend=0.99, bits_lost=6, shift_pixels=32)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        self.operate(sample, draws[0], draws[1], int(draws[2] * self.num_magnitude_bins))
