"""timm's RandAugment, which has other operations and magnitudes than torchvision's, and a string to set them."""

import re
from statistics import NormalDist
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from loader_server.config.fields import expecting
from loader_server.sample.sample import Sample
from loader_server.sample.warp import WarpFilter
from loader_server.transforms.policies import BLENDS, MOVES, Policy
from loader_server.transforms.transform import Draws, Fill, WarpInterpolation, pick, pick_weighted

USUAL = (*MOVES, *BLENDS, "Posterize", "Solarize", "SolarizeAdd", "AutoContrast", "Equalize", "Invert")
_THREE = ("Solarize", "Desaturate", "GaussianBlur")
_WEIGHTED: dict[str, dict[str, float]] = {
    "weights": dict.fromkeys(USUAL, 0.05)
    | {"Rotate": 3, "ShearX": 2, "ShearY": 2, "TranslateX": 1, "TranslateY": 1}
    | dict.fromkeys(("Color", "Sharpness", "AutoContrast"), 0.25),
    "3aw": dict.fromkeys((*BLENDS, "Posterize", "AutoContrast", "Equalize", "Invert"), 1)
    | {"Rotate": 3, "ShearX": 2, "ShearY": 2}
    | dict.fromkeys(_THREE, 6),
}
"""From these sets, no operation is picked twice."""
_FULL = 10
"""The magnitude at which an operation has its full strength."""
_UNIFORM_ABOVE = 100
"""A larger `mstd` stands for a magnitude that is uniform from 0 to `m`."""
_MOST_OPERATIONS = 100
_DRAWS_EACH = 5
_SMOOTH: tuple[WarpFilter, ...] = ("bilinear", "bicubic")
_SECTION = re.compile(r"(m|n|mmax|inc)(\d{1,9})|(p|mstd)(\d{1,9}\.?\d*)|(t)(weights|3aw|3a)")


class _Settings(NamedTuple):
    """By their keys in the string."""

    m: float = _FULL
    n: float = 2
    p: float = 0.5
    mstd: float = 0
    mmax: float = _FULL
    inc: float = 0
    t: str = ""


def _read(policy: object) -> _Settings:
    first, *sections = str(policy).split("-")
    if first != "rand":
        raise ValueError(f"should be like 'rand-m9-mstd0.5-inc1', not {policy!r:.80}.")
    given: dict[str, Any] = {}
    for section in sections:
        if not (match := _SECTION.fullmatch(section)):
            raise ValueError(
                f"has the unknown section {section!r:.80}. It takes m, n, mmax and inc with a whole number, "
                "p and mstd with any number, and tweights, t3a or t3aw."
            )
        key, value = filter(None, match.groups())
        if key in given:
            raise ValueError(f"has {key} twice. Remove one.")
        given[key] = value if key == "t" else float(value)
    settings = _Settings(**given)
    most = len(_WEIGHTED.get(settings.t, ())) or _MOST_OPERATIONS
    if settings.n > most or settings.p > 1:
        raise ValueError(f"should have an n of at most {most} and a p of at most 1, not {policy!r:.80}.")
    return settings


class TimmRandAugment(Policy):
    """The defaults are those of `timm.data.create_transform`."""

    policy: Annotated[_Settings, PlainValidator(_read, json_schema_input_type=str), PlainSerializer(list)]
    interpolation: Annotated[
        Literal["random"] | WarpInterpolation, expecting("nearest, bilinear, bicubic or random")
    ] = "bilinear"
    fill: Fill = (124, 116, 104)
    """ImageNet's mean. It is in levels of 0 to 255, also on floats."""

    @property
    def draws(self) -> int:
        return _DRAWS_EACH * int(self.policy.n)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        for number, name in enumerate(self._names(draws[::_DRAWS_EACH])):
            _, chance, noise, sign, choice = draws[number * _DRAWS_EACH : (number + 1) * _DRAWS_EACH]
            if chance < self.policy.p:
                amount = self._amount(
                    name, self._magnitude(noise) / _FULL, -1 if sign < 0.5 else 1, sample.size
                )
                kind = pick(choice, _SMOOTH) if self.interpolation == "random" else self.interpolation
                fill = tuple(level / 255 for level in self.fill) if sample.image.is_float else self.fill
                self.operate(sample, name, amount, kind, fill)

    def _names(self, draws: Draws) -> list[str]:
        if self.policy.t not in _WEIGHTED:
            return [pick(draw, _THREE if self.policy.t else USUAL) for draw in draws]
        left, names = dict(_WEIGHTED[self.policy.t]), []
        for draw in draws:
            names.append(list(left)[pick_weighted(draw, left.values())])
            del left[names[-1]]
        return names

    def _magnitude(self, draw: float) -> float:
        magnitude, deviation = self.policy.m, self.policy.mstd
        if deviation > _UNIFORM_ABOVE:
            magnitude *= draw
        elif deviation and draw:
            magnitude = NormalDist(magnitude, deviation).inv_cdf(draw)
        return min(max(magnitude, 0), self.policy.mmax or _FULL)

    def _amount(self, name: str, strength: float, sign: int, size: tuple[int, int]) -> float:
        """Without `inc`, some operations change an image least at a middling or a high magnitude."""
        increasing = self.policy.inc or self.policy.t
        if name in BLENDS:
            return max(0.1, 1 + sign * strength * 0.9) if increasing else 0.1 + strength * 1.8
        match name:
            case "Rotate":
                return sign * strength * 30
            case "ShearX" | "ShearY":
                return sign * strength * 0.3
            case "TranslateX" | "TranslateY":
                return sign * strength * 0.45 * size[name == "TranslateX"]
            case "Posterize":
                return max(0, 4 - int(strength * 4)) if increasing else min(8, int(strength * 4))
            case "Solarize":
                threshold = min(256, int(strength * 256))
                return 256 - threshold if increasing else threshold
            case "SolarizeAdd":
                return min(128, int(strength * 110))
            case "Desaturate":
                return 0.5 - 0.5 * min(1, strength)
            case "GaussianBlur":
                return 0.1 + 1.9 * min(1, strength)
        return 0
