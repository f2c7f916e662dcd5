"""Decoding a whole image, of any format, as Pillow does."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from loader_server.decode.png import decode_png
from loader_server.errors import BadSample
from loader_server.sample.reader import Pixels

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_TO_RGB = {"L": cv2.COLOR_GRAY2RGB, "RGBA": cv2.COLOR_RGBA2RGB}


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever Pillow raises for bytes that are already in memory means that they are damaged."""
    # The user's code often turns this on, for itself. Here it would mean grey filler.
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # A dataset's `max_pixels` takes its place.
    try:
        yield
    except (BadSample, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadSample(f"is damaged, or not an image ({', '.join(FORMATS)})") from None
    except Exception as error:
        raise BadSample(f"cannot be decoded ({error})") from None
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = lenient, limit


def open_image(data: bytes) -> Image.Image:
    """Reads the header only. The format is told by the first bytes."""
    if not data:
        raise BadSample("is empty")
    with warnings.catch_warnings(action="ignore"):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def decode_whole(data: bytes, shrink: int = 1) -> Pixels:
    """The image as it is stored. Only a JPEG can be shrunk."""
    with decoding():
        image = open_image(data)
        if shrink > 1:
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
        return to_rgb(image, data)


def stored_values(image: Image.Image, data: bytes) -> NDArray[Any]:
    """`np.asarray(image)`, for an image that was opened from these bytes."""
    return np.asarray(image) if (values := decode_png(data)) is None else values


def to_rgb(image: Image.Image, data: bytes) -> Pixels:
    if image.mode == "RGB":
        return stored_values(image, data)
    if image.mode in _TO_RGB:
        return cast(Pixels, cv2.cvtColor(stored_values(image, data), _TO_RGB[image.mode]))
    if image.mode.startswith("I") or image.mode == "F":
        image = Image.fromarray(_to_8_bits(image))
    image.load()
    image.info.pop("transparency", None)  # It is dropped anyway, and Pillow would warn of that.
    return np.asarray(image.convert("RGB"))


def _to_8_bits(image: Image.Image) -> Pixels:
    """Pillow would clip deep grey images to white. Take the high byte, as it does for deep colour."""
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= top):
        raise BadSample(f"holds {values.dtype} values outside 0 to {top}, which have no 8-bit meaning")
    scaled: Pixels = (np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8)
    return scaled
