"""Steps that hold lists of other steps."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from loader_server.errors import ServerError
from loader_server.transforms.scene import Scene
from loader_server.transforms.step import Draws, Step


def _parse(entries: object, info: ValidationInfo) -> tuple[Step, ...]:
    from loader_server.transforms.table import parse_steps  # The table imports the steps that nest.

    if not isinstance(entries, list) or not entries:
        raise ValueError("should be a list of one or more transforms.")
    try:
        return tuple(parse_steps(entries, "", (info.context or {})["base"]))
    except ServerError as error:
        raise ValueError(str(error)) from None


def describe(steps: tuple[Step, ...] | list[Step]) -> list[Any]:
    """The steps as plain data that is equal for equal steps, however they were typed."""
    return [(type(step).__name__, step.model_dump()) for step in steps]


Steps = Annotated[
    tuple[Step, ...], PlainValidator(_parse, json_schema_input_type=list[Any]), PlainSerializer(describe)
]


def run(steps: tuple[Step, ...], scene: Scene, draws: Draws) -> None:
    """Apply the steps, giving each its own part of the draws."""
    start = 0
    for step in steps:
        if scene.result is not None and step.needs_image and not scene.is_image:
            raise ServerError(
                f"is a {type(scene.result).__name__} at {type(step).__name__}, which needs one image of 1 or 3 "
                "channels. Move it before the step that returned that."
            )
        stop = start + step.draws
        step(scene, draws[start:stop])
        start = stop


def count_draws(steps: tuple[Step, ...]) -> int:
    return sum(step.draws for step in steps)
