"""Postprocessing: float conversion, normalising and erasing. It runs here so that the wire is uint8."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from loader_protocol.samples import Finish, Step

_BLOCK_BYTES = 1 << 19
"""Converted at a time, so that the later passes over it find it in the CPU's cache."""


def _steps(finish: Finish) -> tuple[Step, ...]:
    return finish.steps or (Step("multiply", finish.scale), Step("add", finish.shift))


def _working(finish: Finish) -> type:
    """Halves are computed in float32, so that they are rounded once."""
    return np.float64 if finish.dtype == "float64" else np.float32


def convert_on_host(source: NDArray[Any], out: NDArray[Any], finish: Finish) -> None:
    """NumPy does this, because torch would take every core from the trainer."""
    steps: list[tuple[np.ufunc, NDArray[Any]]] = [
        (getattr(np, step.operation), np.array(step.values, _working(finish)).reshape(-1, 1, 1))
        for step in _steps(finish)
    ]
    rows = max(1, _BLOCK_BYTES * len(out) // max(1, out.nbytes))
    for start in range(0, len(out), rows):
        block = out[start : start + rows]
        block[...] = source[start : start + rows]
        for operation, values in steps:
            operation(block, values, out=block, dtype=values.dtype)


def factors(finish: Finish) -> NDArray[Any]:
    """Each step's values for `convert_on_device`."""
    values = np.broadcast_arrays(*(step.values for step in _steps(finish)))
    return np.array(values, _working(finish))[..., None, None]


def convert_on_device(tensor: torch.Tensor, finish: Finish, factors: torch.Tensor | None) -> torch.Tensor:
    if factors is not None:
        tensor = tensor.to(factors.dtype)
        for step, values in zip(_steps(finish), factors, strict=True):
            getattr(tensor, f"{step.operation}_")(values)
    return tensor.to(getattr(torch, finish.dtype))


class Patch(NamedTuple):
    """One erased rectangle of a batch."""

    region: tuple[int, slice, slice, slice]
    fill: NDArray[np.float32]


def draw_patches(rectangles: NDArray[Any], channels: int, finish: Finish) -> list[Patch]:
    patches = []
    for sample, step in np.argwhere(rectangles[:, :, 2]).tolist():
        top, left, height, width, seed = rectangles[sample, step].tolist()
        if finish.erase[step]:
            fill = np.array(finish.erase[step], np.float32).reshape(-1, 1, 1)
        else:
            fill = np.random.default_rng(seed).standard_normal((channels, height, width), np.float32)
        patches.append(
            Patch((sample, slice(None), slice(top, top + height), slice(left, left + width)), fill)
        )
    return patches


def erase_on_host(images: torch.Tensor, patches: list[Patch]) -> None:
    for region, fill in patches:
        if images.dtype == torch.bfloat16:  # NumPy lacks it.
            images[region].copy_(torch.from_numpy(fill))
        else:
            images.numpy()[region] = fill


def erase_on_device(images: torch.Tensor, patches: list[Patch], fills: torch.Tensor) -> None:
    """`fills` is on the device, and holds the fills of all the patches end to end."""
    for patch, fill in zip(patches, fills.split([patch.fill.size for patch in patches]), strict=True):  # type: ignore[no-untyped-call]
        images[patch.region].copy_(fill.view(patch.fill.shape))
