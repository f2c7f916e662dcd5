"""Chooses the decoder for a file, by its first bytes."""

from loader_server.decode.jpeg import Jpeg
from loader_server.decode.jpeg_header import START, read_header
from loader_server.decode.orientation import read_orientation, upright
from loader_server.decode.photo import Decoded, Photo
from loader_server.decode.whole import decoding, open_image, to_rgb
from loader_server.errors import BadSample


def open_photo(data: bytes, apply_exif: bool, max_pixels: int) -> Photo:
    if data.startswith(START):
        header = read_header(data)
        check_size(header.height, header.width, max_pixels)
        return Jpeg(data, header, read_orientation(header.exif) if apply_exif else 1)
    with decoding():
        image = open_image(data)
        check_size(image.height, image.width, max_pixels)
        pixels = to_rgb(image)
    return Decoded(upright(pixels, read_orientation(image.info.get("exif")) if apply_exif else 1))


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise BadSample(f"has {width:,} x {height:,} pixels, more than max_pixels ({max_pixels:,})")
