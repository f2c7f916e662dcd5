"""Takes the pixels of an uncompressed BMP, TIFF or PPM straight from its bytes. Pillow would copy them thrice."""

from typing import Any, cast

import cv2
import numpy as np
from PIL import ExifTags, TiffImagePlugin

from loader_server.sample.reader import Pixels

_CHANNELS = {("L", "L"): 1, ("RGB", "RGB"): 3, ("RGB", "BGR"): 3}
"""By the image's mode and that of its bytes."""


def read_uncompressed(image: Any, data: bytes) -> Pixels | None:
    """What `np.asarray(image)` gives, for one just opened from these bytes. None if Pillow must do more."""
    if image.format not in ("BMP", "PPM", "TIFF") or not image.tile or _may_be_turned(image):
        return None
    width, height = image.size
    codec, _, start, options = image.tile[0]
    if codec != "raw":
        return None
    order, stride, direction = (options, 0, 1) if isinstance(options, str) else options
    if not (channels := _CHANNELS.get((image.mode, order))):
        return None
    stride, rows = stride or width * channels, 0
    for _, extents, offset, own_options in image.tile:  # A TIFF has strips.
        left, top, right, bottom = extents or (0, 0, width, height)
        if (left, top, right, offset, own_options) != (0, rows, width, start + rows * stride, options):
            return None
        rows = bottom
    if rows != height or stride < width * channels or start + height * stride > len(data):
        return None
    pixels: Any = np.ndarray((height, width, channels), np.uint8, data, start, (stride, channels, 1))
    if order == "BGR":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    if direction < 0:
        pixels = cv2.flip(pixels, 0, pixels if order == "BGR" else None)
    return cast(Pixels, pixels.reshape(height, width) if channels == 1 else pixels)


def _may_be_turned(image: Any) -> bool:
    """Pillow applies a TIFF's orientation as it loads."""
    tags = getattr(image, "tag_v2", {})
    return tags.get(ExifTags.Base.Orientation, 1) != 1 or TiffImagePlugin.XMP in tags
