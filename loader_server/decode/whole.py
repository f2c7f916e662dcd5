"""Decoding a whole image, of any format, as Pillow does."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from loader_server.decode.extensions import missing_decoder
from loader_server.decode.png import decode_png
from loader_server.decode.uncompressed import read_uncompressed
from loader_server.errors import BadSample
from loader_server.sample.reader import Pixels

_COMMON = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_NEVER = ("EPS", "WMF", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG")
"""EPS starts Ghostscript, IPTC opens any other format, and Pillow only recognises the rest."""
_BRANDS = {
    **dict.fromkeys((b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"), ".heic"),
    **dict.fromkeys((b"avif", b"avis"), ".avif"),
}
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_RIFF_CHUNK = struct.Struct("<4sI")
_TO_RGB = {"L": cv2.COLOR_GRAY2RGB, "RGBA": cv2.COLOR_RGBA2RGB}


class InMemory(io.BytesIO):
    """Pillow asks a file for its buffer to learn its length, and `BytesIO` would then copy it all."""

    def getbuffer(self) -> memoryview:
        return memoryview(self.getvalue())


@contextlib.contextmanager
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
        raise BadSample("is damaged, or not an image in a format that Pillow decodes") from None
    except Exception as error:
        raise BadSample(f"cannot be decoded ({error})") from None
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = lenient, limit


def open_image(data: bytes) -> Image.Image:
    """Reads the header only. The format is told by the first bytes."""
    if not data:
        raise BadSample("is empty")
    with warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(UnidentifiedImageError):
            return Image.open(InMemory(data), formats=_COMMON)
        Image.init()
        with contextlib.suppress(UnidentifiedImageError):
            return Image.open(InMemory(data), formats=[name for name in Image.ID if name not in _NEVER])
        return _open_other(data)


def _open_other(data: bytes) -> Image.Image:
    if data.startswith(_JPEG_XL):
        raise BadSample("is JPEG XL, which Pillow cannot read. Convert it with djxl")
    extension = _BRANDS.get(data[8:12], "") if data[4:8] == b"ftyp" else ""
    if fix := missing_decoder(extension):
        raise BadSample(f"is a {extension} file, whose decoder is not installed: {fix}")
    if extension != ".heic":
        raise UnidentifiedImageError
    from pillow_heif import HeifImageFile  # Not registered with Pillow, which the user's code shares.

    return cast(Image.Image, cast(Any, HeifImageFile)(io.BytesIO(data)))


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise BadSample(f"has {width:,} x {height:,} pixels, more than max_pixels ({max_pixels:,})")


def decode_whole(data: bytes, shrink: int = 1) -> Pixels:
    """An 8-bit image as it is stored. Only a JPEG can be shrunk."""
    with decoding():
        image = open_image(data)
        if shrink > 1:
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
        return to_rgb(image, data)


def stored_values(image: Image.Image, data: bytes) -> NDArray[Any]:
    """`np.asarray(image)`, for an image that was opened from these bytes."""
    if image.format == "PNG":
        values = decode_png(data)
    elif image.format == "WEBP" and image.mode == "RGB":
        values = _decode_webp(data)
    else:
        values = read_uncompressed(image, data)
    return np.asarray(image) if values is None else values


def _decode_webp(data: bytes) -> Pixels | None:
    """OpenCV has libwebp too. Pillow takes each file for an animation, and copies a large one four times."""
    end = len(b"RIFF....WEBP")
    while (start := end) + _RIFF_CHUNK.size <= len(data):
        kind, length = _RIFF_CHUNK.unpack_from(data, start)
        end += _RIFF_CHUNK.size + length + length % 2
        if kind == b"ANIM":
            break
        if kind in (b"VP8 ", b"VP8L"):  # It goes alone, or damaged pixels would be read on from the metadata.
            alone = _RIFF_CHUNK.pack(b"RIFF", 4 + end - start) + b"WEBP" + data[start:end]
            pixels = imdecode(alone, cv2.IMREAD_COLOR)
            return None if pixels is None else cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels))
    return None


def imdecode(data: bytes, flags: int) -> NDArray[Any] | None:
    """OpenCV's, with None for any failure."""
    level = cv2.utils.logging.getLogLevel()
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # It warns of each GeoTIFF tag.
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        return None
    finally:
        cv2.utils.logging.setLogLevel(level)


def to_rgb(image: Image.Image, data: bytes) -> Pixels:
    """What `convert("RGB")` gives."""
    if image.mode == "RGB":
        return stored_values(image, data)
    if image.mode in _TO_RGB:
        return cast(Pixels, cv2.cvtColor(stored_values(image, data), _TO_RGB[image.mode]))
    image.load()
    image.info.pop("transparency", None)  # It is dropped anyway, and Pillow would warn of that.
    return np.asarray(image.convert("RGB"))
