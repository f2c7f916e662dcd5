"""Lists of transforms: how they are parsed and run, and the transforms that hold them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, model_validator

from loader_server.errors import ServerError
from loader_server.sample.field import Opaque
from loader_server.sample.image import LazyImage
from loader_server.sample.sample import Sample
from loader_server.transforms.external import hand_out, take_back
from loader_server.transforms.transform import Conversion, Draws, Probability, Transform, pick_weighted


def _parse(entries: object, info: ValidationInfo) -> tuple[Transform, ...]:
    assert info.context
    if not isinstance(entries, list) or not entries:
        raise ValueError("should be a list of one or more transforms.")
    try:
        return tuple(info.context["parse_transforms"](entries, "", info.context["base"]))
    except ServerError as error:
        raise ValueError(str(error)) from None


def describe(transforms: tuple[Transform, ...] | list[Transform]) -> list[Any]:
    """The transforms as plain data that is equal for equal transforms, however they were typed."""
    return [(type(transform).__name__, transform.model_dump()) for transform in transforms]


Transforms = Annotated[
    tuple[Transform, ...], PlainValidator(_parse, json_schema_input_type=list[Any]), PlainSerializer(describe)
]


def run(transforms: tuple[Transform, ...], sample: Sample, draws: Draws) -> None:
    """Apply the transforms, giving each its own part of the draws."""
    start = 0
    for transform in transforms:
        stop = start + transform.draws
        if transform.needs_image and Opaque in map(type, sample.fields.values()):
            for name, field in sample.fields.items():
                if isinstance(field, LazyImage | Opaque):
                    sample.fields[name] = _on_each_image(transform, field, draws[start:stop])
        else:
            transform(sample, draws[start:stop])
        start = stop


def _on_each_image(transform: Transform, field: LazyImage | Opaque, draws: Draws) -> LazyImage | Opaque:
    """In a list of images, such as FiveCrop's, all get the same draws, as they do in torchvision."""
    if isinstance(field, LazyImage):
        transform(alone := Sample({"image": field}), draws)
        return alone.image
    if not isinstance(field.value, list | tuple):
        raise ServerError(
            f"is a {type(field.value).__name__} at {type(transform).__name__}, which needs images of 1 or 3 "
            "channels. Move it before the transform that returned that."
        )
    images = (_on_each_image(transform, take_back(image, field), draws) for image in field.value)
    return Opaque([hand_out(image, None) for image in images])


def count_draws(transforms: tuple[Transform, ...]) -> int:
    return sum(transform.draws for transform in transforms)


class _Container(Transform):
    needs_image = False

    transforms: Transforms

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
        chosen = pick_weighted(draws[0], self.p or [1.0] * len(self.transforms))
        run(self.transforms[chosen : chosen + 1], sample, draws[1:])


class RandomOrder(_Container):
    @property
    def draws(self) -> int:
        return len(self.transforms) + count_draws(self.transforms)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        order = sorted(range(len(self.transforms)), key=draws.__getitem__)
        run(tuple(self.transforms[number] for number in order), sample, draws[len(order) :])


class Views(Transform):
    """Several augmentations of one decode: `count` views through `transforms`, or one for each list in `each`."""

    count: int = Field(2, ge=1, le=64)
    transforms: Transforms = Field((), validate_default=False)
    each: list[Transforms] = Field([], max_length=64)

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
