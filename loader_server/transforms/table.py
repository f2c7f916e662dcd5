"""Every built-in transform, by the name that a config gives it, and the way to all others."""

from pathlib import Path
from typing import Any

from loader_protocol.text import suggest
from loader_server.config.fields import parse
from loader_server.errors import ServerError
from loader_server.transforms import (
    affine,
    colour,
    containers,
    crop,
    detection,
    flip,
    policies,
    postprocessing,
    resize,
)
from loader_server.transforms.auto_augment import AutoAugment
from loader_server.transforms.blur import GaussianBlur
from loader_server.transforms.erase import RandomErasing
from loader_server.transforms.external import UserTransform
from loader_server.transforms.timm_policy import TimmRandAugment
from loader_server.transforms.torchvision import TorchvisionTransform, argument_names, torchvision_transforms
from loader_server.transforms.transform import Transform

_BUILT_IN: list[type[Transform]] = [
    AutoAugment,
    GaussianBlur,
    RandomErasing,
    TimmRandAugment,
    affine.RandomAffine,
    affine.RandomPerspective,
    affine.RandomRotation,
    colour.ColorJitter,
    colour.Grayscale,
    colour.RandomAdjustSharpness,
    colour.RandomAutocontrast,
    colour.RandomEqualize,
    colour.RandomGrayscale,
    colour.RandomPhotometricDistort,
    colour.RandomPosterize,
    colour.RandomSolarize,
    containers.Compose,
    containers.RandomApply,
    containers.RandomChoice,
    containers.RandomOrder,
    containers.Views,
    crop.CenterCrop,
    crop.Pad,
    crop.RandomCrop,
    detection.RandomIoUCrop,
    detection.RandomZoomOut,
    detection.SanitizeBoundingBoxes,
    flip.RandomHorizontalFlip,
    flip.RandomVerticalFlip,
    policies.RandAugment,
    policies.TrivialAugmentWide,
    postprocessing.ConvertImageDtype,
    postprocessing.Normalize,
    postprocessing.PILToTensor,
    postprocessing.ToDtype,
    postprocessing.ToImage,
    postprocessing.ToPureTensor,
    postprocessing.ToTensor,
    resize.RandomResizedCrop,
    resize.RandomShortestSize,
    resize.Resize,
    resize.ResizeToCover,
    resize.ScaleJitter,
]
TRANSFORMS = {kind.__name__: kind for kind in _BUILT_IN}


def parse_transforms(entries: list[Any], where: str, base: Path) -> list[Transform]:
    return [_parse_transform(entry, where, base) for entry in entries]


def _parse_transform(entry: object, where: str, base: Path) -> Transform:
    inside = f"{where}: " if where else ""
    if isinstance(entry, str):
        entry = {entry: None}
    if isinstance(entry, dict) and ("factory" in entry or "kwargs" in entry):
        return parse(UserTransform, entry, where or "factory", base)
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ServerError(
            f"{inside}write a transform as `Name`, `Name: {{key: value}}` or `{{factory: module:function}}`, "
            f"not {entry!r:.80}."
        )
    [(name, arguments)] = entry.items()
    place = f"{where}.{name}".lstrip(".")
    if kind := TRANSFORMS.get(name):
        first = kind.first_argument or next(iter(kind.model_fields), "value")
        return parse(kind, _by_name(arguments, first), place, base, parse_transforms=parse_transforms)
    try:
        others, hint = torchvision_transforms(), ""
    except ImportError:
        others, hint = {}, " For torchvision's other transforms, pip install 'loader-server[torchvision]'."
    if name not in others:
        raise ServerError(
            f"{inside}unknown transform {name!r}. {suggest(name, [*TRANSFORMS, *others])}{hint}"
        )
    arguments = _by_name(arguments, [*argument_names(others[name]), "value"][0])
    deterministic = arguments.pop("deterministic", False)
    return parse(
        TorchvisionTransform, {"name": name, "kwargs": arguments, "deterministic": deterministic}, place, base
    )


def _by_name(arguments: object, first: str) -> dict[Any, Any]:
    """`Resize: 256` gives the first argument."""
    if isinstance(arguments, dict):
        return dict(arguments)
    return {} if arguments is None else {first: arguments}
