"""torchvision's decoders, and the loader of its ImageFolder, from the cache."""

import functools
import inspect
import io
import os
from typing import Any

import torch
import torchvision
from PIL import Image
from torchvision.datasets import folder
from torchvision.io import image

from loader_server.intercept.array_decoders import decoded
from loader_server.intercept.cached import encoded_sizes, is_active
from loader_server.intercept.patching import Function, divert
from loader_server.intercept.pillow_files import find_jpeg_as_rgb

_DECODERS = ("decode_image", "decode_jpeg", "decode_png", "decode_webp")
"""`read_image` reads the file, and calls the first."""


def install() -> None:
    for name in _DECODERS:
        if decoder := getattr(image, name, None):
            first = next(iter(inspect.signature(decoder).parameters))
            divert(decoder, functools.partial(_decode, first))
    divert(getattr(image, "encode_jpeg", None), _encode)
    divert(folder.pil_loader, _pil_loader)


def _pil_loader(original: Function, path: Any) -> Any:
    """Opening the file would take longer than all else. A replaced `open` or `Image.open` must see it, though."""
    usual = type(path) is str and open is io.open and getattr(Image.open, "__globals__", None) is vars(Image)
    found = find_jpeg_as_rgb(path) if usual else None
    return original(path) if found is None else found


def _decode(first: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get(first)
    if type(source) is torch.Tensor and source.dtype == torch.uint8 and source.is_cpu and source.ndim == 1:
        source = source.numpy()
    elif not isinstance(source, str | os.PathLike):
        return original(*args, **kwargs)
    flags = torchvision.__version__, args[1:], [item for item in kwargs.items() if item[0] != first]
    made = []

    def decode() -> Any:
        made.append(original(*args, **kwargs))
        return made[0].numpy() if made[0].is_cpu else None

    array = decoded(f"torchvision.io.{original.__name__}", source, flags, decode) if is_active() else decode()
    return made[0] if made else torch.from_numpy(array)


def _encode(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    encoded_sizes.extend(map(len, result if isinstance(result, list) else [result]))
    return result
