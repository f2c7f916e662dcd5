"""Chooses the decoder for a file, by its first bytes."""

from PIL import ExifTags

from loader_server.decode.jpeg import Jpeg
from loader_server.decode.jpeg_header import START, read_header
from loader_server.decode.orientation import read_orientation, upright
from loader_server.decode.whole import decoding, open_image, to_rgb
from loader_server.errors import BadSample
from loader_server.sample.reader import TURNS, Decoded, ImageReader

_UNDO = {6: 8, 8: 6}
"""Every other orientation undoes itself."""


def open_reader(data: bytes, apply_exif: bool, max_pixels: int) -> ImageReader:
    if data.startswith(START):
        header = read_header(data)
        check_size(header.height, header.width, max_pixels)
        return Jpeg(data, header, read_orientation(header.exif) if apply_exif else 1)
    with decoding():
        image = open_image(data)
        check_size(image.height, image.width, max_pixels)
        turned = image.getexif().get(ExifTags.Base.Orientation, 0) if image.format == "TIFF" else 0
        pixels = to_rgb(image, data)
    if turned in TURNS:  # Pillow turns a TIFF as it loads it, wanted or not.
        return Decoded(pixels if apply_exif else upright(pixels, _UNDO.get(turned, turned)))
    return Decoded(upright(pixels, read_orientation(image.info.get("exif")) if apply_exif else 1))


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise BadSample(f"has {width:,} x {height:,} pixels, more than max_pixels ({max_pixels:,})")
