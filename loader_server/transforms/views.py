"""Views: several augmentations of one decode, for self-supervised training."""

from typing import Self

from pydantic import Field, model_validator

from loader_server.errors import ServerError
from loader_server.sample.sample import Sample
from loader_server.transforms.nesting import Steps
from loader_server.transforms.transform import Draws, Transform


class Views(Transform):
    """Either `count` views through the same `transforms`, or one view for each list in `each`."""

    count: int = Field(2, ge=1, le=64)
    transforms: Steps = Field((), validate_default=False)
    each: list[Steps] = Field([], max_length=64)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.transforms) == bool(self.each) or (self.each and "count" in self.model_fields_set):
            raise ValueError(
                "give `transforms` and `count`, or `each` with a list of transforms for each view."
            )
        return self

    @property
    def branches(self) -> list[tuple[Transform, ...]]:
        return self.each or [self.transforms] * self.count

    @property
    def runs_user_code(self) -> bool:
        return any(transform.runs_user_code for branch in self.branches for transform in branch)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        raise ServerError("cannot be split into views inside another transform. Move Views out of it.")
