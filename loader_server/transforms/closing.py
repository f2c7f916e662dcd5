"""Steps that turn pixels into floats. At the end of a list they are left to the client, on its device."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from loader_protocol.samples import Dtype, Finish
from loader_server.errors import ServerError
from loader_server.transforms.scene import Scene
from loader_server.transforms.step import Draws, Step, listed

_DTYPE_ALIASES = {"float": "float32", "half": "float16", "double": "float64"}


def _dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.").lower()
    return _DTYPE_ALIASES.get(name, name)


Channels = Annotated[tuple[float, ...], BeforeValidator(listed), Field(min_length=1, max_length=3)]


@dataclass(frozen=True)
class Conversion:
    """What the closing steps so far make of a uint8 value: `value * scale + shift`, as `dtype`."""

    dtype: Dtype = "uint8"
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)
    normalized: bool = False

    def finish(self, erase: tuple[tuple[float, ...], ...] = ()) -> Finish | None:
        return None if self.dtype == "uint8" else Finish(self.dtype, self.scale, self.shift, erase)


class Closing(Step):
    def __call__(self, scene: Scene, draws: Draws) -> None:
        """Nothing happens to the pixels in the loader."""

    def convert(self, so_far: Conversion) -> Conversion:
        return so_far


class ToImage(Closing):
    pass


class PILToTensor(Closing):
    pass


class ToPureTensor(Closing):
    pass


class ToTensor(Closing):
    def convert(self, so_far: Conversion) -> Conversion:
        return Conversion("float32", (1 / 255,)) if so_far.dtype == "uint8" else so_far


class ToDtype(Closing):
    dtype: Annotated[
        Literal["uint8", "float16", "bfloat16", "float32", "float64"], BeforeValidator(_dtype_name)
    ]
    scale: bool = False

    def convert(self, so_far: Conversion) -> Conversion:
        if so_far.dtype == "uint8":
            return Conversion(self.dtype, (1 / 255 if self.scale and self.dtype != "uint8" else 1.0,))
        if self.dtype == "uint8":
            raise ServerError("ToDtype goes back to uint8. Leave out the steps that make floats instead.")
        return replace(so_far, dtype=self.dtype)


class Normalize(Closing):
    mean: Channels
    std: Channels
    inplace: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 2 in (len(self.mean), len(self.std)):
            raise ValueError("mean and std should each hold one number, or three.")
        if min(self.std) <= 0:
            raise ValueError(f"std should be above 0, not {list(self.std)}.")
        return self

    def convert(self, so_far: Conversion) -> Conversion:
        so_far = ToTensor().convert(so_far)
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
