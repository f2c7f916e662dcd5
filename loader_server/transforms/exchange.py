"""Images on their way to and from code that knows Pillow, torch or NumPy."""

import sys
from typing import Any, Literal

import numpy as np
from PIL import Image

from loader_server.errors import ServerError
from loader_server.sample.floats import Floats
from loader_server.sample.sample import Sample

Form = Literal["pil", "tensor", "numpy"]


def hand_out(sample: Sample, form: Form) -> Any:
    """A copy of the image, which the receiver may write to."""
    if not sample.is_image:
        return sample.result
    pixels = sample.pixels()
    if form == "numpy":
        return pixels.copy()
    if form == "tensor":
        import torch

        tensor = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
        return tensor.to(getattr(torch, sample.result.dtype)) if isinstance(sample.result, Floats) else tensor
    if sample.result is not None:
        raise ServerError(
            "is floats at a transform with `input: pil`. Move the transform up, or give it `input: tensor`."
        )
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0].copy())


def take_back(sample: Sample, value: Any) -> None:
    """Make `value` the sample's image, or else its result. Tensors are channels first, and arrays last."""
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
        sample.result = value
    elif pixels.dtype == np.uint8:
        sample.result = None
        sample.show(pixels.copy())
    elif pixels.dtype.kind == "f":
        sample.result = Floats(dtype or pixels.dtype.name)  # type: ignore[arg-type]
        sample.show(pixels.astype(np.promote_types(pixels.dtype, np.float32), order="C"))
    else:
        sample.result = value
