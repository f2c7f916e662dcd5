"""Images on their way to and from code that knows Pillow, torch or NumPy."""

import sys
from typing import Any, Literal, cast

import numpy as np
from PIL import Image

from loader_protocol.samples import Dtype
from loader_server.errors import ServerError
from loader_server.sample.field import Field, Opaque
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded

Form = Literal["pil", "tensor", "numpy"]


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
        return LazyImage.of(Decoded(pixels.copy()), "uint8", max_pixels)
    if pixels.dtype.kind != "f":
        return Opaque(value)
    exact = pixels.astype(np.promote_types(pixels.dtype, np.float32), order="C")
    return LazyImage.of(Decoded(exact), cast(Dtype, dtype or pixels.dtype.name), max_pixels)
