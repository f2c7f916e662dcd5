"""Chooses the decoder for a file, by its first bytes."""

from dataclasses import dataclass
from typing import Any, Self, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from loader_server.config.model import DatasetConfig
from loader_server.decode.deep import by_opencv, is_deep_grey, stored_bits
from loader_server.decode.jpeg import Jpeg
from loader_server.decode.jpeg_header import END, START, read_header
from loader_server.decode.orientation import orientation_of, read_orientation, undone, upright
from loader_server.decode.png import without_large_chunks
from loader_server.decode.tiff import Layout, read_layout
from loader_server.decode.tones import Unsettled, check_contrast, flattened, full_scale, is_dull, to_8_bits
from loader_server.decode.whole import check_size, decoding, open_image, stored_values, to_rgb
from loader_server.errors import BadSample
from loader_server.sample.reader import TURNS, Decoded, ImageReader, Pixels

HEADER_BYTES = 32 << 10
"""The header of most JPEGs ends within so many."""

_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_OTHER_READER = "read it in a `python` source, with tifffile or rasterio"


@dataclass(frozen=True)
class Conversion:
    """How a file that is more than one 8-bit picture becomes that."""

    range: tuple[float, float] | None = None
    background: tuple[int, ...] | None = None
    first_page: bool = False
    first_bands: bool = False
    dark_frames: bool = False
    """The dataset's deep files use their whole range, so one that does not is just dark."""

    @classmethod
    def of(cls, options: DatasetConfig) -> Self:
        background = (options.background,) if isinstance(options.background, int) else options.background
        return cls(options.range, background, options.pages == "first", options.bands == "first")


class Converted(Decoded):
    scaled = False
    """Whether it had more than 8 bits."""


_UNSTATED = Conversion()


def open_reader(data: bytes, apply_exif: bool, max_pixels: int, how: Conversion = _UNSTATED) -> ImageReader:
    if data.startswith(START):
        header = read_header(data)
        check_size(header.height, header.width, max_pixels)
        return Jpeg(data, header, read_orientation(header.exif, header.xmp) if apply_exif else 1)
    with decoding():
        if tiff := read_layout(data):
            check_size(tiff.height, tiff.width, max_pixels)
            _check_layout(tiff, how)
        try:
            image = open_sized(data, max_pixels)
        except UnidentifiedImageError:
            if not tiff:
                raise
            image = None
        pixels, scaled = _to_pixels(image, data, tiff, how)
        if tiff:  # Both libraries turn a TIFF as they load it, wanted or not.
            reader = Converted(pixels if apply_exif else undone(pixels, tiff.orientation))
        else:
            assert image
            reader = Converted(upright(pixels, orientation_of(image)) if apply_exif else pixels)
    reader.scaled = scaled
    return reader


def has_whole_header(start: bytes) -> bool:
    """Whether the start of a file is enough for `upright_size`. Only a JPEG has its orientation there for sure."""
    try:
        return start.startswith(START) and bool(read_header(start + END))
    except BadSample:
        return False


def upright_size(data: bytes, apply_exif: bool, max_pixels: int) -> tuple[int, int]:
    """The height and width that `open_reader` would give. Only a file that may be turned is decoded for that."""
    if data.startswith(START):
        reader = open_reader(data + END, apply_exif, max_pixels)
        return reader.height, reader.width
    with decoding():
        if tiff := read_layout(data):
            size, orientation = (tiff.height, tiff.width), tiff.orientation
        else:
            image = open_sized(data, max_pixels)
            if apply_exif and image.format == "PNG" and any(mark in data for mark in _ORIENTATION_MARKS):
                image.load()  # Its metadata may follow its pixels.
            size, orientation = (image.height, image.width), orientation_of(image)
    return size[::-1] if apply_exif and orientation in TURNS and TURNS[orientation].transpose else size


def open_sized(data: bytes, max_pixels: int) -> Image.Image:
    image = open_image(without_large_chunks(data))
    check_size(image.height, image.width, max_pixels)
    return image


def _check_layout(tiff: Layout, how: Conversion) -> None:
    if tiff.pages > 1 and not how.first_page:
        raise Unsettled(
            f"has {tiff.pages:,} pages, and a sample is one picture. Write `pages: first` beside the dataset's "
            f"`source:` to drop the others, save each page as a file, or {_OTHER_READER}"
        )
    if tiff.has_further_bands and not how.first_bands:
        kept = "first" if tiff.colour_bands == 1 else f"first {tiff.colour_bands}"
        raise Unsettled(
            f"has {tiff.bands} bands of {tiff.number} values, and only the {kept} can be served as its picture. "
            f"To get all, {_OTHER_READER}. To drop the others, write `bands: first` beside the dataset's `source:`"
        )


def _to_pixels(
    image: Image.Image | None, data: bytes, tiff: Layout | None, how: Conversion
) -> tuple[Pixels, bool]:
    """And whether they were scaled from more than 8 bits. There is no image if Pillow cannot open a TIFF."""
    if image is None:
        return _from_deep(_exact_values(image, data, tiff), how), True
    bits = stored_bits(image, data, tiff)
    # Pillow stretches these formats' own depth, such as 12 bits, to 16. A `range` is in the file's values.
    is_stretched = image.format in ("PPM", "JPEG2000") and bits not in (0, 16)
    if is_deep_grey(image) and not (is_stretched and how.range):
        return _from_deep(np.asarray(image), how), True
    if bits <= 8:
        return _from_8_bits(image, data, how), False
    if how.range or (tiff and tiff.planar and image.info["compression"] == "raw"):  # Pillow garbles those.
        return _from_deep(_exact_values(image, data, tiff), how), True
    pixels = _from_8_bits(image, data, how)
    if not (how.dark_frames or is_stretched) and is_dull(pixels):
        values = by_opencv(data, tiff)
        check_contrast(pixels.astype(np.uint16) * 257 if values is None else values[..., :3])
    return pixels, True


def _exact_values(image: Image.Image | None, data: bytes, tiff: Layout | None) -> NDArray[Any]:
    if (values := by_opencv(data, tiff)) is not None:
        return values
    if image:
        image.load()  # It names the damage, if that is the cause.
    raise _unreadable(tiff) if tiff else BadSample("cannot be read at its full depth, as `range` asks")


def _unreadable(tiff: Layout) -> BadSample:
    planes = ", stored apart," if tiff.planar else ""
    return Unsettled(
        f"is a TIFF with {tiff.bands} band(s){planes} of {tiff.number} values, which neither Pillow nor OpenCV "
        f"can read in full. Save it as grey or interleaved RGB, or {_OTHER_READER}"
    )


def _from_deep(values: NDArray[Any], how: Conversion) -> Pixels:
    colour = values if values.ndim == 2 else values[..., :3]
    pixels = to_8_bits(colour, how.range)
    if values.ndim == 2:
        pixels = cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))
    if not (how.range or how.dark_frames):
        check_contrast(colour)
    if values.ndim == 2 or values.shape[2] == 3:
        return np.ascontiguousarray(pixels)
    alpha = to_8_bits(values[..., 3], (0, full_scale(values)))
    return flattened(np.ascontiguousarray(pixels), alpha, how.background)


def _from_8_bits(image: Image.Image, data: bytes, how: Conversion) -> Pixels:
    if not image.has_transparency_data:
        return to_rgb(image, data)
    rgba = stored_values(image, data) if image.mode == "RGBA" else np.asarray(image.convert("RGBA"))
    return flattened(cast(Pixels, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)), rgba[..., 3], how.background)
