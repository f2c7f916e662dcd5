"""What a transform is, and the kinds of argument that transforms share."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from loader_protocol.samples import Dtype, Finish
from loader_server.config.fields import Section
from loader_server.errors import ServerError
from loader_server.sample.reader import Pixels
from loader_server.sample.resample import Filter
from loader_server.sample.sample import Sample
from loader_server.sample.warp import WarpFilter

T = TypeVar("T")

UNIT = (1 / 255,)
Draws = Sequence[float]
"""A sample's own random numbers for one transform, uniform from 0 up to 1."""

Probability = Annotated[float, Field(ge=0, le=1)]

MAX_SIDE = 32_768


@dataclass(frozen=True)
class Conversion:
    """What the transforms that make floats do to a pixel: `value * scale + shift`, as `dtype`."""

    dtype: Dtype = "uint8"
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)
    normalized: bool = False

    @property
    def is_unit(self) -> bool:
        """Whether black becomes 0 and white 1."""
        return self.scale == UNIT and not self.normalized

    def finish(self, erase: tuple[tuple[float, ...], ...] = ()) -> Finish | None:
        return None if self.dtype == "uint8" else Finish(self.dtype, self.scale, self.shift, erase)


def check_channels(transform: str, given: int, channels: int) -> None:
    if given > channels:
        raise ServerError(f"has one channel at {transform}, which was given three values. Give it one.")


def _list_promise(schema: dict[str, Any]) -> None:
    schema["properties"].setdefault("deterministic", {"type": "boolean"})


class Transform(Section):
    """Its fields are the arguments of the torchvision v2 transform with the same name."""

    model_config = ConfigDict(
        validate_default=True,  # So that a default equals the same value typed out.
        json_schema_extra=_list_promise,
    )

    first_argument: ClassVar[str] = ""
    """What a lone value, as in `Resize: 256`, stands for, if not the first field."""
    needs_image: ClassVar[bool] = True
    """False for a transform that also takes whatever else an external transform has returned."""
    fixed_draws: ClassVar[int] = 0
    """`draws`, where that does not depend on the arguments."""
    ignores_values: ClassVar[bool] = False
    """Whether it only moves and averages pixels, and so `commutes` with every conversion."""
    stackable: ClassVar[bool] = False
    """Whether it has `on_stack`."""

    @model_validator(mode="wrap")
    @classmethod
    def _check_promise(cls, arguments: Any, build: Callable[[Any], Self]) -> Self:
        """Any transform takes `deterministic`, so that a config need not know which ones are built in."""
        if not isinstance(arguments, dict) or "deterministic" in cls.model_fields:
            return build(arguments)
        transform = build({key: value for key, value in arguments.items() if key != "deterministic"})
        if arguments.get("deterministic") and transform.draws:
            raise ValueError("draws random numbers with these arguments. Remove `deterministic`.")
        return transform

    @property
    def draws(self) -> int:
        """How many random numbers a sample needs. With none the transform is deterministic, and can be cached."""
        return self.fixed_draws

    @property
    def runs_user_code(self) -> bool:
        return False

    @abstractmethod
    def __call__(self, sample: Sample, draws: Draws) -> None: ...

    def commutes(self, conversion: Conversion) -> bool:
        """Whether it may run before this conversion to floats instead of after it, and so on uint8."""
        return self.ignores_values

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        """The same bytes for many small images of one size at once, or None if these cannot be done so."""
        raise NotImplementedError


class Occasional(Transform):
    """A transform that is applied with the probability `p`."""

    fixed_draws = 1

    p: Probability = 0.5

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if draws[0] < self.p:
            self.apply(sample)

    @abstractmethod
    def apply(self, sample: Sample) -> None: ...


def listed(value: object) -> Sequence[object]:
    """For arguments that take one value in place of a list."""
    return value if isinstance(value, list | tuple) else [value]


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError(f"should be [least, most], not {list(pair)}.")
    return pair


def member_name(value: object) -> str:
    """An enum's member, however it is spelt: `InterpolationMode.NEAREST_EXACT` is `nearest-exact`."""
    return str(getattr(value, "value", value)).rpartition(".")[2].lower().replace("_", "-")


def _filter_name(value: object) -> str:
    by_pillow_number = ["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    if type(value) is int and 0 <= value < len(by_pillow_number):
        return by_pillow_number[value]
    return member_name(value)


def _colour(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("should be the image's value alone. Masks are padded with their source's `ignore`.")
    if len(values := listed(0 if value is None else value)) not in (1, 3):
        raise ValueError(f"should be one number or three, not {len(values)}.")
    return values


Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Sizes = Annotated[tuple[Side, ...], BeforeValidator(listed), Field(min_length=1, max_length=2)]
Size = Annotated[Sizes, AfterValidator(lambda sides: (sides[0], sides[-1]))]
"""Height and width. One number stands for both."""
Range = Annotated[tuple[float, float], AfterValidator(_rising)]
PositiveRange = Annotated[tuple[Annotated[float, Field(gt=0)], float], AfterValidator(_rising)]
Zooms = Annotated[
    tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(le=100)]], AfterValidator(_rising)
]
Interpolation = Annotated[Filter, BeforeValidator(_filter_name)]
WarpInterpolation = Annotated[
    WarpFilter, BeforeValidator(lambda value: _filter_name(value).removesuffix("-exact"))
]
Channels = Annotated[tuple[float, ...], BeforeValidator(_colour)]
"""One value for all channels, or one for each."""
Fill = Annotated[tuple[Annotated[float, Field(ge=-255, le=255)], ...], BeforeValidator(_colour)]


def keeps_black(fill: tuple[float, ...], conversion: Conversion) -> bool:
    """Whether the fill means the same before and after the conversion."""
    return not any(fill) and not conversion.normalized


class Filling(Transform):
    """A transform that may uncover parts of the canvas."""

    fill: Fill = (0,)

    def commutes(self, conversion: Conversion) -> bool:
        return keeps_black(self.fill, conversion)


def between(draw: float, low: float, high: float) -> float:
    return low + draw * (high - low)


def pick(draw: float, choices: Sequence[T]) -> T:
    return choices[int(draw * len(choices))]


def pick_weighted(draw: float, weights: Iterable[float]) -> int:
    """The place of one of the weights."""
    ends = list(itertools.accumulate(weights))
    return bisect.bisect(ends, draw * ends[-1], hi=len(ends) - 1)
