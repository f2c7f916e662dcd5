"""Transforms whose code is not ours: their base, the user's own, and the images that go to and from them."""

import inspect
import itertools
import sys
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, PrivateAttr, ValidationInfo, model_validator

from loader_protocol.samples import Dtype
from loader_server.errors import ServerError
from loader_server.runtime.user_code import Generators, blaming_user, load_factory, seed_globals
from loader_server.sample.boxes import Boxes
from loader_server.sample.field import Annotation, Field, Opaque
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded
from loader_server.sample.sample import Sample
from loader_server.transforms.albumentations import ObjectCompose, is_albumentations
from loader_server.transforms.transform import Draws, Transform

Form = Literal["pil", "tensor", "numpy"]


def _sorted(arguments: object) -> object:
    """So that the order in which they were typed does not change the recipe."""
    if isinstance(arguments, dict):
        return dict(sorted(arguments.items(), key=lambda item: str(item[0])))
    return {} if arguments is None else arguments


class ExternalTransform(Transform):
    """Built once, in the fork server, and seeded anew for each sample."""

    needs_image = False

    kwargs: Annotated[dict[str, Any], BeforeValidator(_sorted)] = {}
    deterministic: bool = False
    _transform: Callable[..., Any] = PrivateAttr()
    _generators: Generators = PrivateAttr()
    _runs_user_code: bool = PrivateAttr(False)

    @abstractmethod
    def build(self, base: Path) -> Callable[..., Any]: ...

    @abstractmethod
    def apply(self, image: Field, annotation: Annotation | None) -> Any:
        """A pair: what the transform makes of the image, and of the annotation if it gets one."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What errors call it."""

    @property
    def moves_pixels(self) -> bool:
        return True

    @model_validator(mode="after")
    def _build_seeded(self, info: ValidationInfo) -> Self:
        import torch  # noqa: F401  It can be seeded only once it is there.

        seed_globals(0)
        try:
            self._transform = self.build((info.context or {})["base"])
        except ServerError as error:
            raise ValueError(str(error)) from None
        self._generators = Generators(self._transform)
        return self

    @property
    def draws(self) -> int:
        return 0 if self.deterministic else 1

    @property
    def runs_user_code(self) -> bool:
        return self._runs_user_code

    def __call__(self, sample: Sample, draws: Draws) -> None:
        seed = int(draws[0] * 2**53) if len(draws) else 0
        images = {
            name: field for name, field in sample.fields.items() if isinstance(field, LazyImage | Opaque)
        }
        annotations = sample.of_type(Annotation)  # type: ignore[type-abstract]
        # Each pair is a call of its own with the same seed, so that all fields move alike.
        for (name, image), (key, annotation) in itertools.product(
            images.items(), annotations.items() or [("", None)]
        ):
            if annotation and isinstance(image, LazyImage):
                image.check_size(*image.size)
            changed, target = self._apply_seeded(image, annotation, seed)
            if isinstance(annotation, Boxes) and annotation.has_stray_keypoints(target):
                # torchvision drops a box with its label alone. With rows for labels, it tells which it kept.
                by_row = self._apply_seeded(image, annotation.labelled_by_row(), seed)[1]
                target = annotation.realigned(target, by_row["labels"])
            sample.fields[name] = result = take_back(changed, image)
            if annotation and isinstance(image, LazyImage):
                sample.fields[key] = self._follow(annotation, target, image, result)

    def _apply_seeded(self, image: Field, annotation: Annotation | None, seed: int) -> tuple[Any, Any]:
        seed_globals(seed)
        self._generators.seed(seed)
        pair = self.apply(image, annotation if self.moves_pixels else None)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ServerError(
                f"went to {self.label} as (image, target), and came back as a {type(pair).__name__}."
            )
        return pair[0], pair[1]

    def _follow(
        self, annotation: Annotation, target: Any, before: LazyImage, after: LazyImage | Opaque
    ) -> Annotation:
        if not self.moves_pixels:
            if not isinstance(after, LazyImage) or after.size != before.size:
                raise ServerError(f"changed its size at {self.label}, which is marked image_only.")
            return annotation
        if not isinstance(after, LazyImage):
            kind = type(after.value).__name__
            raise ServerError(f"is a {kind} after {self.label}, but masks and boxes need one image.")
        return annotation.from_torchvision(target, *after.size)

    def load(self, name: str, base: Path) -> Callable[..., Any]:
        found, self._runs_user_code = load_factory(name, base), True
        seed_globals(0)  # An import may have drawn numbers, and only the first one does.
        return found


class UserTransform(ExternalTransform):
    """What `factory(**kwargs)` returns, called on each image."""

    factory: str
    input: Form | None = None
    """By default a Pillow image, or a tensor once the pixels are floats."""
    image_only: bool = False
    """A promise that the transform moves no pixel, so that masks and boxes can pass it by."""
    _for_objects: dict[bool, ObjectCompose] = PrivateAttr({})

    def build(self, base: Path) -> Callable[..., Any]:
        factory = self.load(self.factory, base)
        with blaming_user(f"building {self.factory}"):
            transform: Callable[..., Any] = factory(**self.kwargs)
        if not callable(transform):
            raise ServerError(
                f"{self.factory} returned a {type(transform).__name__}, not a transform to call."
            )
        return transform

    @property
    def label(self) -> str:
        return self.factory

    @property
    def moves_pixels(self) -> bool:
        return not self.image_only

    def apply(self, image: Field, annotation: Annotation | None) -> Any:
        target: Any = annotation.to_torchvision() if annotation else None
        if is_albumentations(self._transform):
            return self._albumentations(hand_out(image, "numpy"), target)
        if target is None:
            return self._transform(hand_out(image, self.input)), None
        if self.input == "numpy":
            target = {k: v.numpy() for k, v in target.items()} if isinstance(target, dict) else target.numpy()
        try:
            return self._transform(hand_out(image, self.input), target)
        except TypeError:
            if _takes_two(self._transform):
                raise
            raise ServerError(
                f"has masks or boxes, but {self.factory} takes only an image. Make it take and return "
                "(image, target) or, if it moves no pixel, set image_only: true."
            ) from None

    def _albumentations(self, image: Any, target: Any) -> tuple[Any, Any]:
        """It takes arrays by keyword, and returns a dict."""
        if isinstance(target, dict):
            if (with_keypoints := "keypoints" in target) not in self._for_objects:
                self._for_objects[with_keypoints] = ObjectCompose(self._transform, with_keypoints)
            return self._for_objects[with_keypoints](image, target)
        result = self._transform(image=image, **({} if target is None else {"mask": target.numpy()}))
        return result["image"], result.get("mask")


def _takes_two(transform: Callable[..., Any]) -> bool:
    try:
        inspect.signature(getattr(transform, "forward", transform)).bind(None, None)
    except TypeError:
        return False
    return True


def hand_out(image: Field, form: Form | None) -> Any:
    """A copy of the image, which the receiver may write to. By default it is Pillow's, or a tensor of floats."""
    if not isinstance(image, LazyImage):
        return image.output()
    pixels, form = image.pixels(), form or ("tensor" if image.is_float else "pil")
    if form == "numpy":
        return pixels.copy()
    if form == "tensor":
        import torch

        tensor = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
        return tensor.to(getattr(torch, image.dtype))
    if image.is_float:
        raise ServerError(
            "is floats at a transform with `input: pil`. Move the transform up, or give it `input: tensor`."
        )
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0].copy())


def take_back(value: Any, before: Field) -> LazyImage | Opaque:
    """The field for what a transform returned. Tensors are channels first, and arrays last."""
    if value is None:
        raise ServerError("became None in a transform. Make that return the image.")
    pixels, dtype = None, ""
    if isinstance(value, Image.Image) and value.mode in ("RGB", "L", "F"):
        pixels = np.atleast_3d(np.asarray(value))
    elif isinstance(value, np.ndarray) and value.ndim in (2, 3):
        pixels = np.atleast_3d(value)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and value.ndim == 3:
        dtype = str(value.dtype).removeprefix("torch.")
        plain = value.as_subclass(torch.Tensor)
        pixels = (plain.float() if dtype == "bfloat16" else plain).numpy(force=True).transpose(1, 2, 0)
    if pixels is None or pixels.shape[2] not in (1, 3) or not pixels.size:
        return Opaque(value)
    max_pixels = before.max_pixels if isinstance(before, LazyImage) else sys.maxsize
    if pixels.dtype == np.uint8:
        own = pixels if isinstance(value, Image.Image) else pixels.copy()  # Pillow's are a copy already.
        return LazyImage.of(Decoded(own), "uint8", max_pixels)
    if pixels.dtype.kind != "f":
        return Opaque(value)
    exact = pixels.astype(np.promote_types(pixels.dtype, np.float32), order="C")
    return LazyImage.of(Decoded(exact), cast(Dtype, dtype or pixels.dtype.name), max_pixels)
