"""Stand-ins for torchvision's ways from an image to a tensor, to floats and to normalised floats."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import functional as v1
from torchvision.transforms import v2

from loader_protocol.samples import Step
from loader_server.intercept.floats import DeferredTensor, Floats, defer, is_ordinary, untouched
from loader_server.intercept.image import as_lazy
from loader_server.intercept.kernels import speed_up
from loader_server.intercept.patching import Function, divert
from loader_server.intercept.session import current, sped_up

_DIVIDED = (Step("divide", (255.0,)),)
_MULTIPLIED = (Step("multiply", (1 / 255,)),)
"""The first transforms divide and the second multiply, which rounds differently."""
_Kinds = tuple[type[torch.Tensor], ...]
"""The classes that a caller keeps."""
_PLAIN, _IMAGES = (torch.Tensor,), (tv_tensors.Image,)
_NUMBERS = frozenset({int, float, np.float64})
_LEAST_SIDE = 2
"""A side of one pixel can have any stride, from which torch's later steps guess a memory format."""


def install() -> None:
    speed_up(v1.to_tensor, _to_tensor, "ToTensor", exact=True)
    speed_up(v1.pil_to_tensor, _pil_to_tensor, "PILToTensor", exact=True)
    speed_up(v1.convert_image_dtype, _convert_image_dtype, "ConvertImageDtype", exact=True)
    speed_up(v2.functional.to_dtype_image, _to_dtype, "ToDtype", exact=True)
    for function in v1.normalize, v2.functional.normalize_image:
        speed_up(function, _normalize, "Normalize", exact=True)
    divert(v2.Transform.forward, _forward)
    divert(v2.Compose.forward, _compose)


def _to_image(step: Any, pic: Any) -> Any:
    tensor = _pil_to_tensor(pic)
    return None if tensor is None else tensor.as_subclass(tv_tensors.Image)


_LONE: dict[type, Function] = {
    v2.ToImage: _to_image,
    v2.ToDtype: lambda step, image: _to_dtype(image, step.dtype, step.scale, _IMAGES),
    v2.Normalize: lambda step, image: _normalize(image, step.mean, step.std, step.inplace, _IMAGES),
}


def _forward(original: Function, self: Any, *inputs: Any) -> Any:
    """For a lone image, v2's search for the inputs and their kernels would cost more than these steps."""
    kernel = _LONE.get(type(self)) if len(inputs) == 1 and current.optimize != "none" else None
    if kernel is None or (result := kernel(self, inputs[0])) is None:
        return original(self, *inputs)
    sped_up[type(self).__name__] += 1
    return result


def _compose(original: Function, self: Any, *inputs: Any) -> Any:
    if len(inputs) != 1 or current.optimize == "none":
        return original(self, *inputs)
    value, steps = inputs[0], list(self.transforms)
    while steps:
        step = steps.pop(0)
        if (
            type(step) is v2.ToImage
            and steps
            and (both := _to_float_image(value, step, steps[0])) is not None
        ):
            value = both
            del steps[0]
        else:
            value = step(value)
    return value


def _to_float_image(pic: Any, to_image: Any, to_dtype: Any) -> torch.Tensor | None:
    """Only a hook could see the uint8 tensor between these two steps, so it need not be made and copied."""
    if not (type(to_dtype) is v2.ToDtype and to_dtype.dtype is torch.float32 and to_dtype.scale):
        return None
    if any(step._forward_hooks or step._forward_pre_hooks for step in (to_image, to_dtype)):
        return None
    usual = isinstance(pic, Image.Image) and pic.mode == "RGB" and min(pic.size) >= _LEAST_SIDE
    if not (usual and (lazy := as_lazy(pic))):
        return None
    sped_up["ToImage"] += 1
    sped_up["ToDtype"] += 1
    levels = np.require(lazy.pixels(), requirements=["C", "W"]).transpose(2, 0, 1)
    return defer(Floats(levels, _MULTIPLIED, interleaved=True), tv_tensors.Image)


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
    return torch.from_numpy(lazy.pixels().copy().transpose(2, 0, 1)) if lazy else None


def _convert_image_dtype(image: Any, dtype: Any = torch.float32) -> torch.Tensor | None:
    return _scaled(image, _DIVIDED, _PLAIN) if dtype is torch.float32 else None


def _to_dtype(
    image: Any, dtype: Any = torch.float32, scale: Any = False, kinds: _Kinds = _PLAIN
) -> torch.Tensor | None:
    return _scaled(image, _MULTIPLIED, kinds) if dtype is torch.float32 and scale else None


def _scaled(image: Any, steps: tuple[Step, ...], kinds: _Kinds) -> torch.Tensor | None:
    if type(image) not in kinds or not is_ordinary(image) or isinstance(image, DeferredTensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if image.dtype != torch.uint8 or not _fits(image.shape):
            return None
        levels = image.clone().numpy()  # It gets the strides that the floats would.
    interleaved = not levels.flags.c_contiguous
    if interleaved and not levels.transpose(1, 2, 0).flags.c_contiguous:
        return None
    return defer(Floats(levels, steps, interleaved), type(image))


def _normalize(
    image: Any, mean: Any, std: Any, inplace: Any = False, kinds: _Kinds = _PLAIN
) -> torch.Tensor | None:
    floats = untouched(image) if type(image) in kinds else None
    if floats is None or floats.touched:
        return None
    means, stds = _numbers(mean), _numbers(std)
    if not (means and stds and (steps := _normalizing(means, stds, floats.levels.shape[-3]))):
        return None
    if inplace:
        floats.steps += steps
        return image  # type: ignore[no-any-return]
    return defer(Floats(floats.levels, floats.steps + steps, floats.interleaved, floats.exact), image.kind)


def _numbers(values: Any) -> tuple[float, ...] | None:
    """timm gives them as tensors."""
    if type(values) is np.ndarray or (type(values) is torch.Tensor and is_ordinary(values)):
        values = values.tolist()
    values = tuple(values) if isinstance(values, (list, tuple)) else (values,)
    return values if _NUMBERS.issuperset(map(type, values)) else None


@functools.lru_cache(maxsize=64)
def _normalizing(means: tuple[float, ...], stds: tuple[float, ...], channels: int) -> tuple[Step, ...] | None:
    """None for numbers so odd that the library may refuse them, or that one scale and shift would overflow."""
    if not {len(means), len(stds)} <= {1, channels}:
        return None
    if not (all(abs(mean) < 1e6 for mean in means) and all(1e-6 < abs(std) < 1e6 for std in stds)):
        return None
    return Step("add", tuple(-float(mean) for mean in means)), Step("divide", tuple(map(float, stds)))
