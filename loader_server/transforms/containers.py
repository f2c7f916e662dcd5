"""Compose, RandomApply, RandomChoice and RandomOrder."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from loader_server.sample.sample import Sample
from loader_server.transforms.conversion import Conversion
from loader_server.transforms.nesting import Steps, count_draws, run
from loader_server.transforms.transform import Draws, Probability, Transform


class _Container(Transform):
    needs_image = False

    transforms: Steps

    @property
    def runs_user_code(self) -> bool:
        return any(transform.runs_user_code for transform in self.transforms)

    def commutes(self, conversion: Conversion) -> bool:
        return all(transform.commutes(conversion) for transform in self.transforms)


class Compose(_Container):
    @property
    def draws(self) -> int:
        return count_draws(self.transforms)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        run(self.transforms, sample, draws)


def spliced(transforms: Iterable[Transform]) -> Iterator[Transform]:
    """The transforms, with those of each Compose in its place."""
    for transform in transforms:
        yield from spliced(transform.transforms) if isinstance(transform, Compose) else [transform]


class RandomApply(_Container):
    p: Probability = 0.5

    @property
    def draws(self) -> int:
        return 1 + count_draws(self.transforms)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if draws[0] < self.p:
            run(self.transforms, sample, draws[1:])


class RandomChoice(_Container):
    p: tuple[Annotated[float, Field(ge=0)], ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.p is not None and (len(self.p) != len(self.transforms) or not any(self.p)):
            raise ValueError(
                f"p should hold {len(self.transforms)} weights, one for each transform, not all 0."
            )
        return self

    @property
    def draws(self) -> int:
        return 1 + max(transform.draws for transform in self.transforms)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        ends = list(itertools.accumulate(self.p or [1.0] * len(self.transforms)))
        chosen = bisect.bisect(ends, draws[0] * ends[-1], hi=len(ends) - 1)
        run(self.transforms[chosen : chosen + 1], sample, draws[1:])


class RandomOrder(_Container):
    @property
    def draws(self) -> int:
        return len(self.transforms) + count_draws(self.transforms)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        order = sorted(range(len(self.transforms)), key=draws.__getitem__)
        run(tuple(self.transforms[number] for number in order), sample, draws[len(order) :])
