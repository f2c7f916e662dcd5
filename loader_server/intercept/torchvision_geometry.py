"""torchvision's random crop and flip on a Pillow image, with the same draws and without its layers of dispatch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_modes_mapping

from loader_server.intercept.cached import is_active
from loader_server.intercept.patching import Function, divert

_TRIES = 10
_FILTERS = pil_modes_mapping | {mode.value: method for mode, method in pil_modes_mapping.items()}
_GET_PARAMS = v1.RandomResizedCrop.get_params


def install() -> None:
    for kind in _TRANSFORMS:
        divert(kind.forward, _forward)


def _forward(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """v2's transforms share their `forward`, and subclasses may change anything, so the class must be exact."""
    transform = _TRANSFORMS.get(type(self))
    usual = transform and len(args) == 1 and not kwargs and isinstance(args[0], Image.Image) and is_active()
    result = transform(self, args[0]) if transform and usual else None
    return original(self, *args, **kwargs) if result is None else result


def _flip(self: Any, image: Image.Image) -> Image.Image | None:
    if self.p != 0.5:  # torch rounds other probabilities before it compares them.
        return None
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if torch.rand(1).item() < self.p else image


def _resized_crop(self: Any, image: Image.Image) -> Image.Image | None:
    method = _FILTERS.get(self.interpolation)
    if method is None or self.antialias is False or len(self.size) != 2 or 0 in image.size:
        return None
    if type(self) is v2.RandomResizedCrop:
        bounds = self._log_ratio.tolist()
    elif self.get_params is _GET_PARAMS:
        bounds = _log_bounds(tuple(self.ratio), torch.get_default_dtype())
    else:
        return None
    top, left, rows, columns = _draw(image.height, image.width, self.scale, self.ratio, bounds)
    cropped, size = image.crop((left, top, left + columns, top + rows)), (self.size[1], self.size[0])
    return cropped if cropped.size == size else cropped.resize(size, method)


@functools.lru_cache(maxsize=16)
def _log_bounds(ratio: tuple[float, ...], dtype: torch.dtype) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _draw(height: int, width: int, scale: Any, ratio: Any, bounds: list[float]) -> tuple[int, int, int, int]:
    """The region. Each number is drawn and rounded by torch, as in torchvision."""
    real = torch.empty(1)
    for _ in range(_TRIES):
        area = height * width * real.uniform_(scale[0], scale[1]).item()
        aspect = real.uniform_(bounds[0], bounds[1]).exp_().item()
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            whole = torch.empty(1, dtype=torch.int64)
            top = int(whole.random_(0, height - rows + 1))
            return top, int(whole.random_(0, width - columns + 1)), rows, columns
    rows = round(width / min(ratio)) if width / height < min(ratio) else height
    columns = round(height * max(ratio)) if width / height > max(ratio) else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


_TRANSFORMS: dict[Any, Callable[[Any, Image.Image], Image.Image | None]] = {
    v1.RandomResizedCrop: _resized_crop,
    v2.RandomResizedCrop: _resized_crop,
    v1.RandomHorizontalFlip: _flip,
    v2.RandomHorizontalFlip: _flip,
}
