"""Stand-ins for torchvision's costly kernels, on Pillow images and on tensors."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as v1
from torchvision.transforms import v2

from loader_server.intercept.floats import defer, is_ordinary, make_real, untouched
from loader_server.intercept.kernels import pair, speed_up, within
from loader_server.intercept.pillow_kernels import MOST_FACTOR, changed
from loader_server.sample.field import split_planes
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded
from loader_server.transforms import tones
from loader_server.transforms.blur import gaussian
from loader_server.transforms.tones import Array

_Result = torch.Tensor | Image.Image | None


def install() -> None:
    for name in "brightness", "contrast", "saturation":  # On Pillow images these call ImageEnhance.
        for function in getattr(v1, f"adjust_{name}"), getattr(v2.functional, f"adjust_{name}_image"):
            speed_up(function, functools.partial(_blend, name), f"adjust_{name}")
    speed_up(v1.F_pil.adjust_hue, _pillow_hue, "adjust_hue")
    speed_up(v1.adjust_hue, functools.partial(_hue, True), "adjust_hue")
    speed_up(v2.functional.adjust_hue_image, functools.partial(_hue, False), "adjust_hue")
    speed_up(v1.F_pil.to_grayscale, _grey, "Grayscale", exact=True)
    for function in (
        v1.gaussian_blur,
        v2.functional.gaussian_blur_image,
        v2.functional._misc._gaussian_blur_image_pil,
    ):
        speed_up(function, _blur, "GaussianBlur")
    for function in v1.hflip, v2.functional.horizontal_flip_image:
        speed_up(function, _flip, "horizontal_flip", exact=True)
    speed_up(v1.F_t.resize, _resize_v1, "resize")
    speed_up(v2.functional.resize_image, _resize_v2, "resize")


def _is_image(tensor: Any, *dtypes: torch.dtype) -> bool:
    """v2 takes an Image out of its class before it calls a kernel."""
    if type(tensor) != torch.Tensor or not is_ordinary(tensor):  # noqa: E721  A deferred class is only equal.
        return False
    return tensor.ndim == 3 and tensor.dtype in dtypes and len(tensor) in (1, 3) and min(tensor.shape[1:]) > 1


def _on_tensor(
    tensor: torch.Tensor, interleaved: bool, change: Callable[..., Array], *arguments: object
) -> torch.Tensor:
    """`interleaved` says whether the library's result would have its channels last in memory."""
    make_real([tensor])
    planes = tensor.numpy()
    pixels = planes.transpose(1, 2, 0) if _is_interleaved(tensor) else cv2.merge(list(planes))
    result = np.atleast_3d(change(np.atleast_3d(pixels), *arguments))
    if interleaved:
        return torch.from_numpy(np.require(result, requirements=["C", "W"])).permute(2, 0, 1)
    planes = np.empty((len(planes), *result.shape[:2]), result.dtype)
    split_planes(result, planes)
    return torch.from_numpy(planes)


def _is_interleaved(tensor: torch.Tensor) -> bool:
    return tensor.stride()[::2] == (1, 3) and tensor.stride(1) >= 3 * tensor.shape[2]


def _blend(name: str, *args: Any, **named: Any) -> _Result:
    if len(args) + len(named) != 2 or not args:
        return None
    image, factor = args[0], named.get(f"{name}_factor", args[-1])
    if not (_is_image(image, torch.uint8) and len(image) == 3 and within(factor, 0, MOST_FACTOR)):
        return None
    if isinstance(factor, int):  # torchvision would multiply in uint8, and wrap around.
        return None
    return _on_tensor(image, _is_interleaved(image), getattr(tones, name), factor)


def _pillow_hue(img: Any, hue_factor: Any) -> _Result:
    fits = isinstance(img, Image.Image) and img.mode == "RGB" and within(hue_factor, -0.5, 0.5)
    return _without_info(changed(img, tones.hue, hue_factor)) if fits else None


def _hue(interleaved: bool, image: Any, hue_factor: Any) -> _Result:
    if not within(hue_factor, -0.5, 0.5):
        return None
    if not _is_image(image, torch.uint8, torch.float32) or len(image) != 3:
        return None
    if image.is_floating_point() and not 0 <= image.min() <= image.max() <= 1:
        return None
    return _on_tensor(image, interleaved, _smooth_hue, hue_factor)


def _smooth_hue(pixels: Array, turn: float) -> Array:
    """On tensors the hue is not rounded to 256 steps."""
    hue, *others = cv2.split(cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV))
    hue += np.float32(turn % 1 * 360)
    hue -= (hue >= 360) * np.float32(360)
    turned: Array = cv2.cvtColor(cv2.merge([hue, *others]), cv2.COLOR_HSV2RGB)
    return (turned + 0.5).astype(np.uint8) if pixels.dtype == np.uint8 else turned


def _grey(img: Any, num_output_channels: Any) -> _Result:
    if not (isinstance(img, Image.Image) and img.mode == "RGB" and num_output_channels == 3):
        return None
    return _without_info(img.convert("L").convert("RGB"))


def _blur(image: Any, kernel_size: Any, sigma: Any = None) -> _Result:
    sizes = pair(kernel_size)
    if np.shape(kernel_size) == (1,) or not all(
        type(size) is int and size > 0 and size % 2 for size in sizes
    ):
        return None
    sigmas = [size * 0.15 + 0.35 for size in sizes] if sigma is None else pair(sigma)
    is_pillow = isinstance(image, Image.Image)
    if not (
        all(within(s, 1e-3, 1e3) for s in sigmas)
        and (is_pillow or _is_image(image, torch.uint8, torch.float32))
    ):
        return None
    width, height = image.size if is_pillow else image.shape[:0:-1]
    if sizes[0] // 2 >= width or sizes[1] // 2 >= height:  # torch refuses to reflect that far.
        return None
    if not is_pillow:
        return _on_tensor(image, False, gaussian, sizes, sigmas)
    return _without_info(changed(image, gaussian, sizes, sigmas))


def _flip(image: Any) -> _Result:
    """torch is quick at this unless the channels are last in memory."""
    fits = _is_image(image, torch.uint8) and len(image) == 3 and _is_interleaved(image)
    return _on_tensor(image, True, cv2.flip, 1) if fits else None


def _resize_v1(img: Any, size: Any, interpolation: Any = "bilinear", antialias: Any = True) -> _Result:
    return (
        _resized(img, size, keeps_layout=False) if interpolation == "bilinear" and antialias is True else None
    )


def _resize_v2(
    image: Any, size: Any, interpolation: Any = "bilinear", max_size: Any = None, antialias: Any = True
) -> _Result:
    usual = getattr(interpolation, "value", interpolation) == "bilinear" and antialias is True
    return _resized(image, size, keeps_layout=True) if usual and max_size is None else None


def _resized(image: Any, size: Any, keeps_layout: bool) -> _Result:
    """A deferred tensor stays one: its steps are linear, so they may as well follow the resize."""
    floats = untouched(image)
    if not _is_image(image, torch.float32 if floats else torch.uint8):
        return None
    if not (isinstance(size, list | tuple) and len(size) == 2) or tuple(size) == image.shape[1:]:
        return None
    if not all(type(side) is int and side > 1 for side in size):
        return None
    interleaved = keeps_layout and (floats.interleaved if floats else image.permute(1, 2, 0).is_contiguous())

    def resize(pixels: Array) -> Array:
        return LazyImage.of(Decoded(pixels)).resize(*size).pixels(planar=not interleaved)

    if not floats:
        return _on_tensor(image, interleaved, resize)
    levels = resize(floats.levels.transpose(1, 2, 0)).transpose(2, 0, 1)
    return defer(replace(floats, levels=levels, interleaved=interleaved))


def _without_info(image: Image.Image | None) -> Image.Image | None:
    """torchvision loses it on the way through an array."""
    if image:
        image.info = {}
    return image
