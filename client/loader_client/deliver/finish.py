"""The closing steps of a pipeline: float, normalise and erase. They run here so that the wire is uint8."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loader_protocol.samples import Finish

_BLOCK_BYTES = 1 << 19
"""Converted at a time, so that the second and third pass over it find it in the CPU's cache."""


def convert_on_host(source: NDArray[Any], out: NDArray[Any], finish: Finish) -> None:
    """NumPy does this, because torch would take every core from the trainer."""
    scale, shift = (np.array(x, out.dtype).reshape(-1, 1, 1) for x in (finish.scale, finish.shift))
    rows = max(1, _BLOCK_BYTES * len(out) // max(1, out.nbytes))
    for start in range(0, len(out), rows):
        block = out[start : start + rows]
        block[...] = source[start : start + rows]
        block *= scale
        block += shift


def convert_on_device(tensor: torch.Tensor, finish: Finish) -> torch.Tensor:
    dtype = getattr(torch, finish.dtype)
    if not finish.scale:
        return tensor.to(dtype)
    exact = torch.promote_types(dtype, torch.float32)
    scale, shift = (
        torch.tensor(x, dtype=exact).view(-1, 1, 1).to(tensor.device, non_blocking=True)
        for x in (finish.scale, finish.shift)
    )
    return tensor.to(exact).mul_(scale).add_(shift).to(dtype)


def erase(images: torch.Tensor, rectangles: NDArray[Any], finish: Finish) -> None:
    for sample, step in zip(*np.nonzero(rectangles[:, :, 2]), strict=True):
        top, left, height, width, seed = rectangles[sample, step].tolist()
        region = images[sample, :, top : top + height, left : left + width]
        if fill := finish.erase[step]:
            values = np.array(fill, np.float32).reshape(-1, 1, 1)
        else:
            values = np.random.default_rng(seed).standard_normal(tuple(region.shape), np.float32)
        if images.device.type == "cpu" and images.dtype != torch.bfloat16:
            region.numpy()[...] = values
        else:
            region.copy_(torch.from_numpy(values).to(images.device, non_blocking=True))
