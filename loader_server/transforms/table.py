"""Every built-in step, by the name that a config gives it."""

from pathlib import Path
from typing import Any

from loader_protocol.text import suggest
from loader_server.config.fields import parse
from loader_server.errors import ServerError
from loader_server.transforms.closing import Normalize, PILToTensor, ToDtype, ToImage, ToPureTensor, ToTensor
from loader_server.transforms.crop import CenterCrop, RandomCrop
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.flip import RandomHorizontalFlip, RandomVerticalFlip
from loader_server.transforms.pad import Pad
from loader_server.transforms.resize import RandomResizedCrop, Resize
from loader_server.transforms.step import Step
from loader_server.transforms.views import Views

_BUILT_IN: list[type[Step]] = [
    CenterCrop,
    Normalize,
    PILToTensor,
    Pad,
    RandomCrop,
    RandomErasing,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    ToDtype,
    ToImage,
    ToPureTensor,
    ToTensor,
    Views,
]
STEPS = {kind.__name__: kind for kind in _BUILT_IN}


def parse_steps(entries: list[Any], where: str, base: Path) -> list[Step]:
    return [_parse_step(entry, where, base) for entry in entries]


def _parse_step(entry: object, where: str, base: Path) -> Step:
    inside = f"{where}: " if where else ""
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ServerError(
            f"{inside}write a transform as `Name` or `Name: {{key: value}}`, not {entry!r:.80}."
        )
    [(name, arguments)] = entry.items()
    if name not in STEPS:
        raise ServerError(f"{inside}unknown transform {name!r}. {suggest(name, STEPS)}")
    kind = STEPS[name]
    if not isinstance(arguments, dict):  # `Resize: 256` gives the first argument.
        first = next(iter(kind.model_fields), "value")
        arguments = {} if arguments is None else {first: arguments}
    return parse(kind, arguments, f"{where}.{name}".lstrip("."), base)
