"""Parts of a sample that say more than their plain value would."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_protocol.samples import Dtype, Finish
from loader_server.sample.reader import Pixels


@dataclass(slots=True)
class Planes:
    """An image that is sent as planes, and converted by the client."""

    pixels: Pixels
    finish: Finish | None = None
    erased: NDArray[np.int32] | None = None


@dataclass(slots=True)
class AsTensor:
    """An array that arrives as a tensor. With `dtype` it travels narrow, and the client widens it."""

    array: NDArray[Any]
    dtype: Dtype | None = None


@dataclass(slots=True)
class Each:
    """A value that is batched as a list with an item for each sample, since its size varies."""

    value: object
