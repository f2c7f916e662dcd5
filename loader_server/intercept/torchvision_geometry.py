"""torchvision's random crop on a Pillow image, without its layers of dispatch. It draws the region itself."""

from typing import Any

from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_modes_mapping

from loader_server.intercept.cached import is_active
from loader_server.intercept.patching import Function, divert

_FILTERS = pil_modes_mapping | {mode.value: method for mode, method in pil_modes_mapping.items()}
_CROPS = v1.RandomResizedCrop, v2.RandomResizedCrop


def install() -> None:
    for kind in _CROPS:
        divert(kind.forward, _forward)


def _forward(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """v2's transforms share their `forward`, and subclasses may change anything, so the class must be exact."""
    usual = type(self) in _CROPS and len(args) == 1 and not kwargs and isinstance(args[0], Image.Image)
    method = _FILTERS.get(self.interpolation) if usual and is_active() else None
    if method is None or self.antialias is False or len(self.size) != 2:
        return original(self, *args, **kwargs)
    image, size = args[0], (self.size[1], self.size[0])
    if type(self) is v1.RandomResizedCrop:
        top, left, rows, columns = self.get_params(image, self.scale, self.ratio)
    else:
        drawn = (getattr(self, "make_params", None) or self._get_params)([image])  # Renamed in 0.21.
        top, left, rows, columns = drawn["top"], drawn["left"], drawn["height"], drawn["width"]
    cropped = image.crop((left, top, left + columns, top + rows))
    return cropped if cropped.size == size else cropped.resize(size, method)
