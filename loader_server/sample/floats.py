"""Images that became floats in the worker, because a transform that needs floats comes after that."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_protocol.samples import Dtype
from loader_server.sample.resample import Filter


class Floats(NamedTuple):
    """As a sample's result: its picture holds floats, which the trainer gets as a tensor of `dtype`."""

    dtype: Dtype


def resample_floats(values: NDArray[Any], height: int, width: int, kind: Filter) -> NDArray[Any]:
    method = Image.Resampling[kind.partition("-")[0].upper()]
    planes = np.moveaxis(values, 2, 0).astype(np.float32)
    return np.dstack([np.asarray(Image.fromarray(plane).resize((width, height), method)) for plane in planes])
