"""Finds what can be drawn in a sample of any structure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loader_server.sample.reader import Pixels
from loader_server.transforms.containers import Views, spliced
from loader_server.transforms.postprocessing import Postprocessing
from loader_server.transforms.transform import Conversion, Transform


@dataclass
class Parts:
    images: list[Pixels] = field(default_factory=list)
    """One for each view, as RGB."""
    mask: NDArray[Any] | None = None
    """A class for each pixel."""
    instances: Sequence[NDArray[Any]] = ()
    """A mask for each object."""
    boxes: Sequence[Sequence[float]] | None = None
    labels: Sequence[int] = ()
    """One for each box."""
    keypoints: Sequence[Sequence[Sequence[float]]] = ()
    """For each box: x, y and visibility of each."""
    target: object = None


def conversions(transforms: Sequence[Transform]) -> list[Conversion]:
    """What the steps do to the pixel values of each view."""
    transforms, conversion = list(spliced(transforms)), Conversion()
    for number, transform in enumerate(transforms):
        if isinstance(transform, Views):
            whole = (
                [*transforms[:number], *branch, *transforms[number + 1 :]] for branch in transform.branches
            )
            return [each for branch in whole for each in conversions(branch)]
        if isinstance(transform, Postprocessing):
            conversion = transform.convert(conversion)
    return [conversion]


def find_parts(sample: object, applied: Sequence[Conversion]) -> Parts:
    parts, leaves = Parts(), list(_leaves(sample, None))
    named = dict(leaves)
    if np.shape(named.get("boxes", ()))[1:] == (4,):
        parts.boxes = boxes = named["boxes"].tolist()
        if np.shape(named.get("labels", 0)) == (len(boxes),):
            parts.labels = named["labels"].tolist()
        if np.shape(named.get("keypoints", 0))[::2] == (len(boxes), 3):
            parts.keypoints = named["keypoints"].tolist()
        leaves = [(key, value) for key, value in leaves if np.ndim(value) == 3 and key != "keypoints"]
    for key, value in leaves:
        plane = _plane(value)
        fits = plane is not None and bool(parts.images) and plane.shape == parts.images[0].shape[:2]
        if key == "masks" and np.ndim(value) == 3:
            parts.instances = list(value)
        elif fits and value.dtype.kind in "biu" and (value.ndim == 2 or value.dtype != np.uint8):
            parts.mask = plane
        elif (image := _channels_last(value, first=not parts.images)) is not None:
            parts.images.append(_visible(image, applied[min(len(parts.images), len(applied) - 1)]))
        elif parts.target is None and np.ndim(value) <= 1:
            parts.target = value.tolist() if isinstance(value, np.ndarray) else value
    return parts


def _leaves(value: Any, key: object) -> Iterator[tuple[object, Any]]:
    """Each leaf, with the nearest dict key above it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, torch.Tensor):
        yield key, (value.float() if value.is_floating_point() else value).numpy()
    else:
        yield key, value


def _plane(value: Any) -> Any:
    shape = np.shape(value)
    return value if len(shape) == 2 else value[0] if len(shape) == 3 and shape[0] == 1 else None


def _channels_last(value: Any, first: bool) -> Any:
    if np.ndim(value) == 2 and first:
        return value[..., None]
    if np.ndim(value) != 3 or not value.size:
        return None
    return value.transpose(1, 2, 0) if len(value) in (1, 3) else value if value.shape[2] in (1, 3) else None


def _visible(values: NDArray[Any], applied: Conversion) -> Pixels:
    if applied.dtype != "uint8" and values.dtype.kind == "f":
        values = (values - applied.shift) / applied.scale
    elif values.dtype != np.uint8:  # The user's own code scaled them, in a way that can only be guessed.
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        low, high = (0, 1) if values.min() >= 0 and values.max() <= 1 else (values.min(), values.max())
        values = (values - low) * 255 / ((high - low) or 1)
    pixels = np.rint(np.nan_to_num(values)).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
