"""Defers the floats of an Albumentations `Compose` that ends in `Normalize` and `ToTensorV2`.

An array cannot be deferred, so `Normalize` passes its pixels on as they are, and only where the very next call
turns them into a tensor.
"""

import functools
import sys
import threading
from typing import Any

import numpy as np
import torch

from loader_protocol.samples import Step
from loader_server.errors import ServerError
from loader_server.intercept.floats import Floats, Levels, defer
from loader_server.intercept.kernels import speed_up
from loader_server.intercept.patching import Function, divert
from loader_server.intercept.session import current

_STACKS = {"images", "volume", "volumes"}
"""Targets that `Normalize` reshapes, and that `ToTensorV2` takes by another method or not at all."""


class _Tail(threading.local):
    normalize: Any = None
    """That of the innermost running `Compose`, if `ToTensorV2` follows it."""
    owed: tuple[tuple[Levels, tuple[Step, ...]], ...] = ()
    """The pixels that it has passed on."""


_tail = _Tail()


def install() -> None:
    library = sys.modules["albumentations"]
    if library.__version__.startswith("2.0."):  # What lies between the two calls is not public.
        divert(library.Compose.__call__, _compose)
        speed_up(library.Normalize.apply, _normalize, "albumentations.Normalize", exact=True)
        speed_up(library.ToTensorV2.apply, _to_tensor, "ToTensorV2", exact=True)


def _compose(original: Function, self: Any, /, *args: Any, **data: Any) -> Any:
    outside = _tail.normalize, _tail.owed
    _tail.normalize, _tail.owed = None if current.optimize == "none" else _last_normalize(self, data), ()
    try:
        result = original(self, *args, **data)
        if _tail.owed:
            raise ServerError(
                'was not normalised, since Albumentations skipped ToTensorV2. Set optimize to "none".'
            )
        return result
    finally:
        _tail.normalize, _tail.owed = outside


def _last_normalize(compose: Any, data: dict[str, Any]) -> Any:
    library = sys.modules["albumentations"]
    if type(compose) is not library.Compose or len(compose.transforms) < 2:
        return None
    *earlier, normalize, to_tensor = compose.transforms
    if type(normalize) is not library.Normalize or type(to_tensor) is not library.ToTensorV2:
        return None
    targets = normalize._additional_targets
    if to_tensor.p < 1 or to_tensor.replay_mode or targets != to_tensor._additional_targets:
        return None
    if any(targets.get(key, key) in _STACKS for key in data) or _occurs(normalize, earlier):
        return None
    return normalize if normalize.normalization == "standard" else None


def _occurs(transform: object, others: Any) -> bool:
    return any(other is transform or _occurs(transform, getattr(other, "transforms", ())) for other in others)


def _normalize(self: Any, img: Any, **params: Any) -> Levels | None:
    if self is not _tail.normalize or type(img) is not np.ndarray or img.dtype != np.uint8:
        return None
    if img.ndim != 3 or img.shape[2] != 3 or not img.size:
        return None
    means, factors = (tuple(np.ravel(values).tolist()) for values in (self.mean_np, self.denominator))
    if not (steps := _steps(self, means, factors)):
        return None
    pixels = img.copy()
    _tail.owed += ((pixels, steps),)
    return pixels


@functools.lru_cache(maxsize=16)
def _steps(normalize: Any, means: tuple[float, ...], factors: tuple[float, ...]) -> tuple[Step, ...] | None:
    """None unless they give the library's own float for every level."""
    if not {len(means), len(factors)} <= {1, 3}:
        return None
    steps = Step("add", tuple(-mean for mean in means)), Step("multiply", factors)
    ramp = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    theirs = type(normalize).apply.__wrapped__(normalize, ramp).transpose(2, 0, 1)
    ours = Floats(ramp.transpose(2, 0, 1), steps).make().numpy()
    return steps if theirs.dtype == ours.dtype and np.array_equal(theirs, ours) else None


def _to_tensor(self: Any, img: Any, **params: Any) -> torch.Tensor | None:
    for pixels, steps in _tail.owed:
        if pixels is img:
            _tail.owed = tuple(owed for owed in _tail.owed if owed[0] is not img)
            return defer(Floats(pixels.transpose(2, 0, 1), steps, interleaved=True))
    return None
