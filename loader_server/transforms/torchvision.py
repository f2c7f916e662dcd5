"""The transforms of torchvision v2 that are not built in. They run as they are."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, TypeAdapter, ValidationError

from loader_protocol.text import suggest
from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, Field
from loader_server.sample.image import LazyImage
from loader_server.transforms.external import ExternalTransform, hand_out
from loader_server.transforms.transform import Interpolation

_ON_BATCHES = ("CutMix", "MixUp")
_ON_TENSORS = ("GaussianNoise", "LinearTransformation", "ToPILImage")


def torchvision_transforms() -> dict[str, Any]:
    """By name. Raises `ImportError` without torchvision."""
    from torchvision.transforms import v2

    return {
        name: kind
        for name, kind in vars(v2).items()
        if isinstance(kind, type) and issubclass(kind, v2.Transform) and kind is not v2.Transform
    }


def argument_names(kind: Any) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


class TorchvisionTransform(ExternalTransform):
    name: str
    _arguments: dict[str, Any] = PrivateAttr()
    _by_mask_fill: dict[int, Callable[..., Any]] = PrivateAttr({})

    def build(self, base: Path) -> Callable[..., Any]:
        if self.name in _ON_BATCHES:
            raise ServerError("it mixes the samples of a batch. Call it on each batch in the training loop.")
        if self.name == "SanitizeKeyPoints":
            raise ServerError("keypoints that leave the image lose their visibility without it. Remove it.")
        kind = torchvision_transforms()[self.name]
        valid = argument_names(kind)
        if unknown := [key for key in self.kwargs if key not in valid]:
            raise ServerError(f"unknown key {unknown[0]!r}. {suggest(unknown[0], [*valid, 'deterministic'])}")
        self._arguments = {key: self._argument(key, value, base) for key, value in self.kwargs.items()}
        try:
            transform: Callable[..., Any] = kind(**self._arguments)
        except (TypeError, ValueError, KeyError) as error:
            raise ServerError(f"torchvision refuses these arguments: {error}") from None
        return transform

    @property
    def label(self) -> str:
        return self.name

    def apply(self, image: Field, annotation: Annotation | None) -> Any:
        given = hand_out(image, "tensor" if self.name in _ON_TENSORS else None)
        if self.name == "GaussianNoise" and isinstance(image, LazyImage) and not image.is_float:
            noisy = self._transform(given / 255)  # Older versions take floats only.
            return noisy.mul(255).round().clamp(0, 255).byte(), annotation and annotation.to_torchvision()
        if annotation:
            return self._padding_masks_with(annotation.fill)(given, annotation.to_torchvision())
        return self._transform(given), None

    def _padding_masks_with(self, fill: int) -> Callable[..., Any]:
        """torchvision would pad a mask with the image's fill, which is some class's number."""
        if not hasattr(self._transform, "fill"):
            return self._transform
        if fill not in self._by_mask_fill:
            from torchvision.tv_tensors import Mask

            fills = {Mask: fill, "others": self._transform.fill}
            kind = torchvision_transforms()[self.name]
            self._by_mask_fill[fill] = kind(**{**self._arguments, "fill": fills})
        return self._by_mask_fill[fill]

    def _argument(self, key: str, value: Any, base: Path) -> Any:
        """The object that a config's plain value stands for."""
        import torch
        from torchvision.transforms import v2
        from torchvision.tv_tensors import BoundingBoxFormat

        if key == "interpolation":
            try:
                return v2.InterpolationMode(TypeAdapter(Interpolation).validate_python(value))
            except ValidationError:
                return _member(v2.InterpolationMode, key, value)
        if key == "format":
            return _member(BoundingBoxFormat, key, value)
        if key in ("transformation_matrix", "mean_vector"):
            return torch.tensor(value, dtype=torch.float32)
        if key == "lambd":
            return self.load(str(value), base)
        if key == "fill" and isinstance(value, dict):
            raise ServerError("give the image's fill alone. Masks are padded with their source's `ignore`.")
        return value


def _member(choices: Any, key: str, value: object) -> Any:
    name = str(value).rpartition(".")[2].upper()
    if name not in choices.__members__:
        raise ServerError(f"unknown {key} {value!r}. {suggest(name, map(str.lower, choices.__members__))}")
    return choices[name]
