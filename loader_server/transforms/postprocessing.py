"""Transforms that turn pixels into floats. At the end of a list they are left to the client, on its device."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, model_validator

from loader_server.errors import ServerError
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import UNIT, Channels, Conversion, Draws, Transform, check_channels

_DTYPE_ALIASES = {"float": "float32", "half": "float16", "double": "float64"}


def _dtype_name(value: object) -> str:
    if isinstance(value, dict):
        raise ValueError("should be the image's type alone. Masks and boxes have theirs already.")
    name = str(value).removeprefix("torch.").lower()
    return _DTYPE_ALIASES.get(name, name)


ImageDtype = Annotated[
    Literal["uint8", "float16", "bfloat16", "float32", "float64"], BeforeValidator(_dtype_name)
]


class Postprocessing(Transform):
    stackable = True

    def convert(self, so_far: Conversion) -> Conversion:
        return so_far

    @property
    def makes_floats(self) -> bool:
        return False

    def __call__(self, sample: Sample, draws: Draws) -> None:
        """Convert in the worker, for a later transform that needs the floats or an earlier one that made them."""
        if self.makes_floats:
            sample.map_images(self._to_floats)

    def _to_floats(self, image: LazyImage) -> LazyImage:
        conversion = self.convert(Conversion(image.dtype, normalized=image.is_float))
        pixels: NDArray[Any] = image.pixels()
        height, width, channels = pixels.shape
        check_channels("Normalize", len(conversion.scale), channels)
        exact = np.float64 if conversion.dtype == "float64" else np.float32
        values: NDArray[Any] = pixels.astype(exact, order="C").reshape(height, -1)
        # Whole rows, since NumPy is slow to broadcast three numbers.
        values *= np.tile(np.array(conversion.scale * 3, exact)[:channels], width)
        values += np.tile(np.array(conversion.shift * 3, exact)[:channels], width)
        return image.with_pixels(values.reshape(pixels.shape), conversion.dtype)

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        return None if self.makes_floats else images


class Unchanged(Postprocessing):
    """A transform between kinds of image that are all the same here."""

    ignores_values = True
    needs_image = False


class ToImage(Unchanged):
    pass


class PILToTensor(Unchanged):
    pass


class ToPureTensor(Unchanged):
    pass


class ToTensor(Postprocessing):
    @property
    def makes_floats(self) -> bool:
        return True

    def convert(self, so_far: Conversion) -> Conversion:
        return Conversion("float32", UNIT) if so_far.dtype == "uint8" else so_far


class _Cast(Postprocessing):
    dtype: ImageDtype

    @property
    def makes_floats(self) -> bool:
        return self.dtype != "uint8"

    @property
    def scales(self) -> bool:
        return True

    def convert(self, so_far: Conversion) -> Conversion:
        if so_far.dtype == "uint8":
            return Conversion(self.dtype, UNIT if self.scales else (1.0,))
        return replace(so_far, dtype=self.dtype)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.map_images(self._to_floats if self.makes_floats else self._to_bytes)

    def _to_bytes(self, image: LazyImage) -> LazyImage:
        if not image.is_float:
            return image
        levels = image.pixels() * (255.999 if self.scales else 1)
        return image.with_pixels(levels.clip(0, 255).astype(np.uint8), "uint8")


class ConvertImageDtype(_Cast):
    dtype: ImageDtype = "float32"


class ToDtype(_Cast):
    scale: bool = False

    @property
    def scales(self) -> bool:
        return self.scale


class Normalize(ToTensor):
    mean: Channels
    std: Channels
    inplace: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.std) <= 0:
            raise ValueError(f"std should be above 0, not {list(self.std)}.")
        return self

    def convert(self, so_far: Conversion) -> Conversion:
        so_far = super().convert(so_far)
        if not so_far.normalized:
            self._check_scale(so_far.scale[0] < 1)
        mean, std, scale, shift = np.broadcast_arrays(self.mean, self.std, so_far.scale, so_far.shift)
        return Conversion(
            so_far.dtype, tuple((scale / std).tolist()), tuple(((shift - mean) / std).tolist()), True
        )

    def _check_scale(self, scaled: bool) -> None:
        if scaled and max(self.mean) > 1:
            raise ServerError(
                f"Normalize has the mean {list(self.mean)}, but the pixels run from 0 to 1 there. Divide mean "
                "and std by 255, or put `ToDtype: {dtype: float32, scale: false}` before it."
            )
        if not scaled and 0 < max(self.mean) < 1:
            raise ServerError(
                f"Normalize has the mean {list(self.mean)}, but the pixels run from 0 to 255 there. Give the "
                "ToDtype before it `scale: true`."
            )
