"""Transforms whose code is not ours: their base, and the user's own."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, ValidationInfo, model_validator

from loader_server.errors import ServerError
from loader_server.runtime.user_code import Generators, blaming_user, load_factory, seed_globals
from loader_server.sample.field import Field
from loader_server.sample.sample import Sample
from loader_server.transforms.exchange import Form, hand_out, take_back
from loader_server.transforms.transform import Draws, Transform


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
    def apply(self, sample: Sample) -> None: ...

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
        seed_globals(seed)
        self._generators.seed(seed)
        self.apply(sample)

    def load(self, name: str, base: Path) -> Callable[..., Any]:
        found, self._runs_user_code = load_factory(name, base), True
        seed_globals(0)  # An import may have drawn numbers, and only the first one does.
        return found


def take_pair(sample: Sample, annotations: Field, pair: object, step: str) -> None:
    """Keep the image and target that a transform returned."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ServerError(f"went to {step} as (image, target), and came back as a {type(pair).__name__}.")
    take_back(sample, pair[0])
    if not sample.is_image:
        raise ServerError(f"is a {type(pair[0]).__name__} after {step}, but masks and boxes need one image.")
    sample.annotations = annotations.from_torchvision(pair[1], *sample.size)


class UserTransform(ExternalTransform):
    """What `factory(**kwargs)` returns, called on each image."""

    factory: str
    input: Form | None = None
    """By default a Pillow image, or a tensor once the pixels are floats."""
    image_only: bool = False
    """A promise that the transform moves no pixel, so that masks and boxes can pass it by."""

    def build(self, base: Path) -> Callable[..., Any]:
        factory = self.load(self.factory, base)
        with blaming_user(f"building {self.factory}"):
            transform: Callable[..., Any] = factory(**self.kwargs)
        if not callable(transform):
            raise ServerError(
                f"{self.factory} returned a {type(transform).__name__}, not a transform to call."
            )
        return transform

    def apply(self, sample: Sample) -> None:
        annotations = None if self.image_only else sample.annotations
        size, transform = sample.size, self._transform
        if any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__):
            self._albumentations(sample, annotations)
        elif annotations:
            self._with_target(sample, annotations)
        else:
            take_back(sample, transform(self._image(sample)))
        if sample.annotations and self.image_only and (sample.size != size or not sample.is_image):
            raise ServerError(f"changed its size at {self.factory}, which is marked image_only.")

    def _image(self, sample: Sample) -> Any:
        return hand_out(sample, self.input or ("pil" if sample.result is None else "tensor"))

    def _with_target(self, sample: Sample, annotations: Field) -> None:
        sample.check_size(*sample.size)
        target = annotations.to_torchvision()
        if self.input == "numpy":
            target = {k: v.numpy() for k, v in target.items()} if isinstance(target, dict) else target.numpy()
        try:
            pair = self._transform(self._image(sample), target)
        except TypeError:
            if _takes_two(self._transform):
                raise
            raise ServerError(
                f"has masks or boxes, but {self.factory} takes only an image. Make it take and return "
                "(image, target) or, if it moves no pixel, set image_only: true."
            ) from None
        take_pair(sample, annotations, pair, self.factory)

    def _albumentations(self, sample: Sample, annotations: Field | None) -> None:
        """It takes arrays by keyword, and returns a dict."""
        image = hand_out(sample, "numpy")
        if annotations is None:
            take_back(sample, self._transform(image=image)["image"])
            return
        if isinstance(mask := annotations.to_torchvision(), dict):
            raise ServerError(
                f"has boxes, which {self.factory} would not get. Wrap it in a function of (image, target) or, "
                "if it moves no pixel, set image_only: true."
            )
        made = self._transform(image=image, mask=mask.numpy())
        take_pair(sample, annotations, (made["image"], made["mask"]), self.factory)


def _takes_two(transform: Callable[..., Any]) -> bool:
    try:
        inspect.signature(getattr(transform, "forward", transform)).bind(None, None)
    except TypeError:
        return False
    return True
