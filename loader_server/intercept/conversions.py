"""Stand-ins for torchvision's ways from an image to a tensor, to floats and to normalised floats."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from PIL import Image

from loader_protocol.samples import Step
from loader_server.intercept.floats import DeferredTensor, Floats, defer, is_ordinary, untouched
from loader_server.intercept.image import as_lazy
from loader_server.intercept.kernels import speed_up

_DIVIDED = (Step("divide", (255.0,)),)
_MULTIPLIED = (Step("multiply", (1 / 255,)),)
"""The first transforms divide and the second multiply, which rounds differently."""
_LEAST_SIDE = 2
"""A side of one pixel can have any stride, from which torch's later steps guess a memory format."""


def install() -> None:
    from torchvision.transforms import functional as v1
    from torchvision.transforms.v2 import functional as v2

    speed_up(v1.to_tensor, _to_tensor, "ToTensor", exact=True)
    speed_up(v1.pil_to_tensor, _pil_to_tensor, "PILToTensor", exact=True)
    speed_up(v1.convert_image_dtype, _convert_image_dtype, "ConvertImageDtype", exact=True)
    speed_up(v2.to_dtype_image, _to_dtype, "ToDtype", exact=True)
    speed_up(v1.normalize, _normalize, "Normalize", exact=True)
    speed_up(v2.normalize_image, _normalize, "Normalize", exact=True)


def _to_tensor(pic: Any) -> torch.Tensor | None:
    if torch.get_default_dtype() != torch.float32:
        return None
    if isinstance(pic, Image.Image) and min(pic.size) >= _LEAST_SIDE and (lazy := as_lazy(pic)):
        pixels = lazy.pixels(planar=True)
    elif type(pic) is np.ndarray and pic.dtype == np.uint8 and pic.ndim in (2, 3):
        pixels = np.atleast_3d(pic)
        if not _fits(pixels.transpose(2, 0, 1).shape) or min(pic.strides) < 0:  # torch refuses the latter.
            return None
        pixels = pixels.copy()
    else:
        return None
    return defer(Floats(pixels.transpose(2, 0, 1), _DIVIDED))


def _fits(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and 1 <= shape[0] <= 4 and min(shape[1:]) >= _LEAST_SIDE


def _pil_to_tensor(pic: Any) -> torch.Tensor | None:
    lazy = as_lazy(pic) if isinstance(pic, Image.Image) else None
    return torch.from_numpy(lazy.pixels().copy()).permute(2, 0, 1) if lazy else None


def _convert_image_dtype(image: Any, dtype: Any = torch.float32) -> torch.Tensor | None:
    return _scaled(image, _DIVIDED) if dtype is torch.float32 else None


def _to_dtype(image: Any, dtype: Any = torch.float32, scale: Any = False) -> torch.Tensor | None:
    return _scaled(image, _MULTIPLIED) if dtype is torch.float32 and scale else None


def _scaled(image: Any, steps: tuple[Step, ...]) -> torch.Tensor | None:
    if type(image) is not torch.Tensor or image.dtype != torch.uint8 or not is_ordinary(image):
        return None
    if not _fits(image.shape):
        return None
    levels = image.clone().numpy()  # It gets the strides that the floats would.
    if levels.flags.c_contiguous:
        return defer(Floats(levels, steps))
    return defer(Floats(levels, steps, True)) if levels.transpose(1, 2, 0).flags.c_contiguous else None


def _normalize(image: Any, mean: Any, std: Any, inplace: Any = False) -> torch.Tensor | None:
    floats = untouched(image) if type(image) is DeferredTensor else None
    if floats is None or floats.touched:
        return None
    means, stds = (_numbers(values, floats.levels.shape[-3]) for values in (mean, std))
    if not (means and stds and (steps := _normalizing(means, stds))):
        return None
    if inplace:
        floats.steps += steps
        return image  # type: ignore[no-any-return]
    return defer(dataclasses.replace(floats, steps=floats.steps + steps))


def _numbers(values: Any, channels: int) -> tuple[float, ...] | None:
    """One for each channel, or one for all. timm gives them as tensors."""
    if type(values) is np.ndarray or (type(values) is torch.Tensor and is_ordinary(values)):
        values = values.tolist()
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    return (
        values if len(values) in (1, channels) and all(isinstance(v, int | float) for v in values) else None
    )


@functools.lru_cache(maxsize=64)
def _normalizing(means: tuple[float, ...], stds: tuple[float, ...]) -> tuple[Step, ...] | None:
    """None for numbers so odd that the library may refuse them, or that one scale and shift would overflow."""
    if not (all(abs(mean) < 1e6 for mean in means) and all(1e-6 < abs(std) < 1e6 for std in stds)):
        return None
    return Step("add", tuple(-float(mean) for mean in means)), Step("divide", tuple(map(float, stds)))
