"""A Pillow image whose pixels are computed when they are first wanted."""

import numpy as np
from PIL import Image

from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded


def as_lazy(image: Image.Image) -> LazyImage | None:
    """The pixels of an RGB or L image. They are never a view of the cache."""
    if image.mode not in ("RGB", "L") or 0 in image.size:
        return None
    return LazyImage.of(Decoded(np.atleast_3d(np.asarray(image))))


def from_lazy(lazy: LazyImage, like: Image.Image) -> Image.Image:
    """An RGB or L image of these pixels, with the `info` of `like`."""
    pixels = lazy.pixels()
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    image.info = like.info.copy()
    return image
