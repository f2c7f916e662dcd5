"""Stand-ins for Pillow's costly kernels: ImageEnhance, Gaussian blur, shears and shifts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from loader_server.intercept.image import as_lazy, from_lazy, pending_of
from loader_server.intercept.kernels import pair, speed_up, within
from loader_server.intercept.patching import Function, divert
from loader_server.intercept.session import current
from loader_server.sample.warp import WarpFilter, offsets_along_axis, slide
from loader_server.transforms import tones
from loader_server.transforms.blur import three_boxes

_ENHANCERS: dict[type, Callable[[tones.Array, float], tones.Array]] = {
    ImageEnhance.Brightness: tones.brightness,
    ImageEnhance.Color: tones.saturation,
    ImageEnhance.Contrast: tones.contrast,
    ImageEnhance.Sharpness: tones.sharpness,
}
_FILTERS: dict[int, WarpFilter] = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_WIDEST_BLUR = 20
"""Pillow's time does not grow with the radius, and OpenCV's does."""
MOST_FACTOR = 2
"""Beyond it, a blend would magnify the one level by which the grey or smooth image may differ."""


def install() -> None:
    for kind in _ENHANCERS:
        divert(vars(kind)["__init__"], _start_enhancer)
        kind.__getattr__ = _degenerate  # type: ignore[attr-defined]
    speed_up(ImageEnhance.Color.enhance, _enhance, "ImageEnhance")
    speed_up(Image.Image.filter, _filter, "ImageFilter.GaussianBlur")
    speed_up(Image.Image.transform, _transform, "Image.transform")


def changed(image: object, change: Callable[..., tones.Array], *arguments: object) -> Image.Image | None:
    """A new image with `change(pixels, *arguments)`, if this is an RGB or L image."""
    if not isinstance(image, Image.Image) or (lazy := as_lazy(image)) is None:
        return None
    return from_lazy(lazy.with_pixels(change(lazy.pixels(), *arguments)), image)


def _start_enhancer(original: Function, self: Any, image: Any) -> None:
    """Most of an enhancer's time goes into `degenerate`, the image to blend with. That waits until it is read."""
    fits = current.optimize == "auto" and type(self) in _ENHANCERS and isinstance(image, Image.Image)
    is_own_grey = fits and image.mode == "L" and type(self) is ImageEnhance.Color
    if fits and not is_own_grey and (lazy := as_lazy(image)):
        self.image, self._source, self._pending = image, lazy, pending_of(image)
    else:
        original(self, image)


def _degenerate(self: Any, name: str) -> Any:
    if "_source" not in vars(self) or name not in ("degenerate", "intermediate_mode"):
        return object.__getattribute__(self, name)
    image = self.image
    type(self).__init__.__wrapped__(self, from_lazy(vars(self).pop("_source"), image))
    self.image = image
    return getattr(self, name)


def _enhance(self: Any, factor: Any) -> Image.Image | None:
    if "_source" not in vars(self) or "degenerate" in vars(self) or not within(factor, 0, MOST_FACTOR):
        return None
    source = self._source = self._source.computed()
    pixels = source.pixels()
    if self._pending is None or self._pending is not pending_of(self.image):  # It may have been edited since.
        now = as_lazy(self.image)
        if now is None or not np.array_equal(pixels, now.pixels()):
            return None
    result = from_lazy(source.with_pixels(_ENHANCERS[type(self)](pixels, factor)), self.image)
    if isinstance(self, ImageEnhance.Brightness | ImageEnhance.Contrast):
        result.info = {}  # Pillow takes it from `degenerate`.
    return result


def _filter(self: Image.Image, filter: Any) -> Image.Image | None:
    if type(filter) is not ImageFilter.GaussianBlur:
        return None
    sigmas = pair(filter.radius)
    fits = all(within(sigma, 0, _WIDEST_BLUR) for sigma in sigmas) and np.shape(filter.radius) != (1,)
    return changed(self, three_boxes, sigmas) if fits else None


def _transform(
    self: Image.Image, size: Any, method: Any, data: Any = None, resample: Any = 0, *, fillcolor: Any = None
) -> Image.Image | None:
    """Shears and shifts along one axis. OpenCV has no bicubic that is near enough to Pillow's to turn with."""
    if not (isinstance(method, int) and method == Image.Transform.AFFINE and isinstance(data, list | tuple)):
        return None
    if not (isinstance(resample, int) and resample in _FILTERS and self.mode in ("RGB", "L")):
        return None
    if not (isinstance(size, list | tuple) and tuple(size) == self.size and min(self.size) > 1):
        return None
    if len(data) != 6 or not all(within(value, -1e5, 1e5) for value in data):
        return None
    if not (along := offsets_along_axis(data, self.height, self.width)):
        return None
    offsets, across = along
    if (abs(offsets % 1 - 0.5) < 1e-6).any():  # Rounding would decide whether a pixel at the edge is filled.
        return None
    fill = list(Image.new(self.mode, (1, 1), fillcolor or 0).tobytes())
    return changed(self, slide, offsets, across, _FILTERS[resample], fill)
