"""Float tensors that a worker pickled as uint8."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from loader_client.deliver.placement import Placement
from loader_protocol.samples import Finish


class _Placements(threading.local):
    """A `Placement` hands out memory on one thread only."""

    def __init__(self) -> None:
        self.current = Placement(torch.device("cpu"), pin_memory=False, channels_last=False)
        self.interleaved = Placement(torch.device("cpu"), pin_memory=False, channels_last=True)


_placements = _Placements()


@contextlib.contextmanager
def floats_in(placement: Placement) -> Iterator[None]:
    """Floats that this thread unpickles are made straight in pinned memory, or on its current device stream."""
    outside, _placements.current = _placements.current, placement
    try:
        yield
    finally:
        _placements.current = outside


def rebuild_batch(parts: list[NDArray[Any]], finishes: list[Finish | None]) -> torch.Tensor:
    return _placements.current.stack_mixed(parts, finishes)()  # type: ignore[no-any-return]


def rebuild_image(planes: NDArray[Any], finish: Finish, interleaved: bool) -> torch.Tensor:
    placement = _placements.interleaved if interleaved else _placements.current
    return placement.stack([planes[None]], "uint8", finish, None)()[0]  # type: ignore[no-any-return]
