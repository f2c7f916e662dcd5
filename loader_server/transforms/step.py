"""What a step is, and the kinds of argument that steps share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from loader_server.config.fields import Section
from loader_server.decode.photo import Pixels
from loader_server.transforms.resample import Filter
from loader_server.transforms.scene import Scene

Draws = Sequence[float]
"""A sample's own random numbers for one step, uniform from 0 up to 1."""

MAX_SIDE = 32_768


class Step(Section):
    """Its fields are the arguments of the torchvision v2 transform with the same name."""

    @property
    def draws(self) -> int:
        """How many random numbers a sample needs. With none the step is deterministic, and can be cached."""
        return 0

    @property
    def watched(self) -> Sequence[str]:
        """The user's files that the step was built from."""
        return ()

    @abstractmethod
    def __call__(self, scene: Scene, draws: Draws) -> None: ...

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        """The same bytes for many small images of one size at once, or None if there is no such way."""
        return None


def listed(value: object) -> object:
    """For arguments that take one value in place of a list."""
    return value if isinstance(value, list | tuple) else [value]


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError(f"should be [least, most], not {list(pair)}.")
    return pair


def _filter_name(value: Any) -> Any:
    by_pillow_number = ["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    if type(value) is int and 0 <= value < len(by_pillow_number):
        return by_pillow_number[value]
    return str(getattr(value, "value", value)).rpartition(".")[2].lower().replace("_", "-")


Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Sizes = Annotated[tuple[Side, ...], BeforeValidator(listed), Field(min_length=1, max_length=2)]
Size = Annotated[Sizes, AfterValidator(lambda sides: (sides[0], sides[-1]))]
"""Height and width. One number stands for both."""
Probability = Annotated[float, Field(ge=0, le=1)]
Range = Annotated[tuple[float, float], AfterValidator(_rising)]
PositiveRange = Annotated[tuple[Annotated[float, Field(gt=0)], float], AfterValidator(_rising)]
Interpolation = Annotated[Filter, BeforeValidator(_filter_name)]
Fill = Annotated[
    tuple[Annotated[int, Field(ge=0, le=255)], ...],
    BeforeValidator(listed),
    Field(min_length=1, max_length=3),
]


def between(draw: float, low: float, high: float) -> float:
    return low + draw * (high - low)
