"""Transforms that hold lists of other transforms."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from loader_server.errors import ServerError
from loader_server.sample.field import Opaque
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import Draws, Transform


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


Steps = Annotated[
    tuple[Transform, ...], PlainValidator(_parse, json_schema_input_type=list[Any]), PlainSerializer(describe)
]


def run(transforms: tuple[Transform, ...], sample: Sample, draws: Draws) -> None:
    """Apply the transforms, giving each its own part of the draws."""
    start = 0
    for transform in transforms:
        if transform.needs_image:
            for field in sample.fields.values():
                if type(field) is Opaque:
                    raise ServerError(
                        f"is a {type(field.value).__name__} at {type(transform).__name__}, which needs one image "
                        "of 1 or 3 channels. Move it before the transform that returned that."
                    )
        stop = start + transform.draws
        transform(sample, draws[start:stop])
        start = stop


def count_draws(transforms: tuple[Transform, ...]) -> int:
    return sum(transform.draws for transform in transforms)
