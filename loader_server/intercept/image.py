"""Pillow images whose pixels are computed when they are first wanted.

A lazy image is one of Pillow's own classes, so that its type and attributes are real. It only lacks `_im`, the
pixel buffer. Any code that asks for that gets it made, and from then on the image is an ordinary one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from loader_server.cache.entries import Key
from loader_server.intercept.cached import CachedImage, inside
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, ImageReader, Pixels, Region

T = TypeVar("T")

CHANNELS = {"L": 1, "P": 1, "LA": 2, "I;16": 2, "RGB": 3, "RGBA": 4, "CMYK": 4}
"""The modes that can be lazy, and the bytes in a pixel of each."""

_core: Any = vars(Image)["core"]


class Pending(NamedTuple):
    """The pixels that a lazy image will have."""

    lazy: LazyImage
    blank: Any
    """A buffer of one pixel, which has the mode and the palette."""
    source: CachedImage | None = None
    """What `lazy` reads in the end, unless its pixels are in this process's own memory."""
    key: Key | None = None
    """Stands for the file and the steps since, as long as no step looks random."""

    def use(self, compute: Callable[[LazyImage], T], keep: bool = True) -> T:
        """The result must be no view of the pixels."""
        if self.source:
            return self.source.use(lambda: compute(self.lazy), keep)
        with inside:
            return compute(self.lazy)


def pending_of(image: Image.Image) -> Pending | None:
    state = image.__dict__
    pending: Pending | None = None if "_im" in state else state.get("_pending")
    if pending and (pending.blank.mode != image.mode or state.get("tile")):  # Pillow is changing it.
        return None
    return pending


def loaded(image: Image.Image) -> Pending | None:
    """For methods that begin with `load`."""
    if image.__dict__.get("tile") or image.palette or "_webp_key" in image.__dict__:
        image.load()
    return pending_of(image)


def make_lazy(image: Any, pending: Pending) -> None:
    """Also does what `load` does to a palette."""
    if image.palette and image.palette.dirty:
        image._im = pending.blank.copy()
        Image.Image.load(image)
        pending = pending._replace(blank=image._im)
    image.__dict__.pop("_im", None)
    image._pending = pending


def derived(image: Any, pending: Pending) -> Image.Image:
    """A new lazy image, which takes from `image` what the results of Pillow's methods do."""
    result = image._new(pending.blank)
    result._size = pending.lazy.size[::-1]
    result._pending = pending
    del result._im
    return result  # type: ignore[no-any-return]


def blank(mode: str) -> Any:
    return _core.new(mode, (1, 1))


def to_buffer(pixels: Pixels, like: Any) -> Any:
    """A copy in one of Pillow's buffers, with the mode and palette of another."""
    image: Any = Image.Image()
    image._mode, image._size = like.mode, (pixels.shape[1], pixels.shape[0])
    image._im = like.crop((0, 0, *image.size)) if like.mode == "P" else _core.new(like.mode, image.size)
    image.frombytes(np.ascontiguousarray(pixels).data.cast("B"))
    return image._im


def to_pixels(image: Image.Image) -> Pixels:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


class _Buffer:
    """`Image._im`, for an image that has none of its own."""

    def __get__(self, image: Any, owner: type) -> Any:
        if image is None or (pending := image.__dict__.get("_pending")) is None:
            raise AttributeError("_im")
        image._im = buffer = pending.use(lambda lazy: to_buffer(lazy.pixels(), pending.blank))
        image._pending = None
        return buffer


def install() -> None:
    Image.Image._im = _Buffer()  # type: ignore[assignment]


class _Copies(ImageReader):
    def __init__(self, pending: Pending) -> None:
        self.height, self.width = pending.lazy.size
        self._pending = pending

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        return self._pending.use(lambda lazy: lazy.crop(region).pixels().copy())


def as_lazy(image: Image.Image) -> LazyImage | None:
    """The pixels of an RGB or L image. They are never a view of the cache."""
    if image.mode not in ("RGB", "L") or 0 in image.size:
        return None
    if pending := loaded(image):
        return LazyImage.of(_Copies(pending)) if pending.source else pending.lazy
    return LazyImage.of(Decoded(to_pixels(image)))


def from_lazy(lazy: LazyImage, like: Image.Image) -> Image.Image:
    """An RGB or L image of these pixels, which nobody may write to afterwards, with the `info` of `like`."""
    pixels = lazy.pixels()
    return derived(
        like, Pending(LazyImage.of(Decoded(pixels)), blank("RGB" if pixels.shape[2] == 3 else "L"))
    )
