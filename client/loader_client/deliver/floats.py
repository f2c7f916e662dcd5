"""Float tensors that a worker pickled as uint8."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loader_client.deliver.buffers import Buffers
from loader_client.deliver.postprocessing import convert_on_host
from loader_protocol.samples import Finish

_buffers = functools.cache(Buffers)


def rebuild_floats(
    levels: NDArray[np.uint8], finish: Finish, touched: Mapping[int, NDArray[Any]] | None = None
) -> torch.Tensor:
    """An image or a batch of them. `touched` has the rows of a batch that were floats in the worker already."""
    floats = _buffers().empty(levels.shape, finish.dtype)
    source, out = (levels, floats) if levels.ndim == 4 else (levels[None], floats[None])
    start = 0
    for row, values in sorted((touched or {}).items()):
        convert_on_host(source[start:row], out[start:row], finish)
        out[row], start = values, row + 1
    convert_on_host(source[start:], out[start:], finish)
    return torch.from_numpy(floats)
