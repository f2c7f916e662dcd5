"""The methods of Pillow's images that need no pixel buffer. Any unusual argument goes to Pillow's own."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageFile
from PIL.WebPImagePlugin import WebPImageFile

from loader_server.decode.orientation import stored_window, upright
from loader_server.intercept import image as lazy_images
from loader_server.intercept.cached import encoded_sizes, inside, is_active, step_key
from loader_server.intercept.image import Pending, blank, derived, loaded, make_lazy, pending_of
from loader_server.intercept.patching import Function, divert
from loader_server.intercept.pillow_files import load_lazily, open_file
from loader_server.intercept.pillow_resize import resize
from loader_server.intercept.pillow_webp import load_webp_lazily
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import TURNS, ImageReader, Pixels, Region

_ORIENTATIONS = {0: 2, 1: 4, 2: 8, 3: 3, 4: 6, 5: 5, 6: 7}
"""The EXIF orientation that does what each of Pillow's `Transpose` methods does."""
_CONVERSIONS = {("L", "RGB"): cv2.COLOR_GRAY2RGB, ("RGBA", "RGB"): cv2.COLOR_RGBA2RGB}


def install() -> None:
    lazy_images.install()
    if getattr(Image.open, "__globals__", None) is vars(Image):  # A replacement must run for every file.
        divert(Image.open, open_file)
    divert(ImageFile.ImageFile.load, _load_file)
    load_webp = WebPImageFile.load  # It has a closure, for `super`, and so cannot be diverted.
    WebPImageFile.load = lambda self: _load_webp(load_webp, self)  # type: ignore[method-assign]
    for name, stand_in in _METHODS.items():
        divert(getattr(Image.Image, name), stand_in)


class _Access:
    """What `load` gives. Most callers drop it, so the buffer is made only when it is used."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __getattr__(self, name: str) -> Any:
        if name == "_access":
            self._access: Any = self._image.im.pixel_access(self._image.readonly)
            return self._access
        return getattr(self._access, name)

    def __getitem__(self, place: Any) -> Any:
        return self._access[place]

    def __setitem__(self, place: Any, value: Any) -> None:
        self._access[place] = value


def _load(original: Function, image: Any) -> Any:
    if not (pending := pending_of(image)):
        return original(image)
    if image.palette:
        make_lazy(image, pending)
    return _Access(image)


def _load_file(original: Function, image: Any) -> Any:
    if pending_of(image) or (image.tile and is_active() and load_lazily(image)):
        return Image.Image.load(image)
    return original(image)


def _load_webp(original: Function, image: Any) -> Any:
    unloaded, key = "_webp_key" in vars(image), vars(image).pop("_webp_key", None)
    if unloaded and image._im is None and is_active() and load_webp_lazily(image, key):
        return Image.Image.load(image)
    return original(image)


def _copy(original: Function, image: Any) -> Any:
    return derived(image, pending) if (pending := loaded(image)) else original(image)


def _convert(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    mode = args[0] if args else kwargs.get("mode")
    if len(args) + len(kwargs) == 1 and isinstance(mode, str) and (pending := loaded(image)):
        if mode == image.mode:
            return derived(image, pending)
        if (image.mode, mode) in _CONVERSIONS and "transparency" not in image.info:
            lazy = LazyImage.of(_Converted(pending.lazy, _CONVERSIONS[image.mode, mode]))
            key = pending.key and step_key(pending.key, mode)
            return derived(image, Pending(lazy, blank(mode), pending.source, key))
    return original(image, *args, **kwargs)


def _crop(original: Function, image: Any, box: Any = None) -> Any:
    if type(box) not in (tuple, list) or tuple(map(type, box)) != (int,) * 4:
        return original(image, box)
    (left, top, right, bottom), (width, height) = box, image.size
    if not (0 <= left < right <= width and 0 <= top < bottom <= height and (pending := loaded(image))):
        return original(image, box)
    region = top, left, bottom - top, right - left
    if region[2:] == (height, width):
        return derived(image, pending)
    Image._decompression_bomb_check((right - left, bottom - top))
    # The largest centred crop of some shape is the only one that does not look random.
    centred = abs(width - left - right) <= 1 and abs(height - top - bottom) <= 1
    fixed = centred and (region[2] == height or region[3] == width)
    key = step_key(pending.key, region) if pending.key and fixed else None
    return derived(image, Pending(pending.lazy.crop(region), pending.blank, pending.source, key))


def _transpose(original: Function, image: Any, method: Any) -> Any:
    if not (isinstance(method, int) and method in _ORIENTATIONS and (pending := loaded(image))):
        return original(image, method)
    orientation = _ORIENTATIONS[method]
    if orientation in (2, 4) and not pending.source and image.mode == "RGB":
        return derived(image, Pending(pending.lazy.flip(horizontal=orientation == 2), pending.blank))
    lazy = LazyImage.of(_Turned(pending.lazy, orientation))
    key = pending.key and step_key(pending.key, orientation)
    return derived(image, Pending(lazy, pending.blank, pending.source, key))


def _resize(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    result = resize(original, image, *args, **kwargs) if is_active() else None
    return original(image, *args, **kwargs) if result is None else result


def _tobytes(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs and (pending := loaded(image)):
        return pending.use(lambda lazy: np.ascontiguousarray(lazy.pixels()).tobytes())
    return original(image, *args, **kwargs)


def _save(original: Function, image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
    original(image, fp, *args, **kwargs)
    if hasattr(fp, "getbuffer") and not inside.depth:
        encoded_sizes.append(fp.tell())


_METHODS: dict[str, Callable[..., Any]] = {
    "load": _load,
    "copy": _copy,
    "convert": _convert,
    "crop": _crop,
    "transpose": _transpose,
    "resize": _resize,
    "tobytes": _tobytes,
    "save": _save,
}


class _Converted(ImageReader):
    def __init__(self, lazy: LazyImage, code: int) -> None:
        self.height, self.width = lazy.size
        self._lazy, self._code = lazy, code

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        return np.asarray(cv2.cvtColor(self._lazy.crop(region).pixels(), self._code))


class _Turned(ImageReader):
    def __init__(self, lazy: LazyImage, orientation: int) -> None:
        self.height, self.width = lazy.size[:: -1 if TURNS[orientation].transpose else 1]
        self._lazy, self._orientation = lazy, orientation

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        window = stored_window(region, self.height, self.width, self._orientation)
        return upright(self._lazy.crop(window).pixels(), self._orientation).reshape(*region[2:], -1)
