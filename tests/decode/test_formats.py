import contextlib
import io
import random
import struct
import warnings
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from loader_server.decode.formats import open_reader, open_sized
from loader_server.decode.uncompressed import read_uncompressed
from loader_server.decode.whole import decoding, open_image, to_rgb
from loader_server.errors import BadSample
from tests.kit import REAL_DATA, encoded, needs_real_data, picture


def decode(data, exif=True, max_pixels=10**8):
    return open_reader(data, exif, max_pixels).whole()


def by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))


def with_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("size", [(1, 1), (37, 53)])
@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"restart_marker_blocks": 3}),
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("PNG", "P", {"transparency": bytes(range(100))}),
        ("PNG", "1", {}),
        ("WEBP", "RGB", {}),
        ("BMP", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("GIF", "P", {}),
        ("PPM", "RGB", {}),
    ],
)
def test_every_format_becomes_the_rgb_that_pillow_gives(format, mode, options, size):
    data = encoded(picture(*size).convert(mode), format, **options)
    assert np.array_equal(decode(data), by_pillow(data))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("format", "options"), [("BMP", {}), ("PPM", {}), ("TIFF", {}), ("TIFF", {"tiffinfo": {278: 3}})]
)
def test_uncompressed_pixels_are_pillows_or_are_left_to_it(format, options, mode):
    draw = random.Random(0)
    for width in range(5, 9):  # A BMP pads its rows to four bytes.
        clean = encoded(picture(10, width).convert(mode), format, **options)
        assert np.array_equal(read_uncompressed(open_image(clean), clean), Image.open(io.BytesIO(clean)))
        for _ in range(100):
            data = bytearray(clean[: draw.choice([None, None, -1])])
            data[draw.randrange(min(len(data), 180))] = draw.choice([0, 1, 2, 3, 8, 255])
            try:
                with decoding():
                    pixels = read_uncompressed(open_sized(bytes(data), 10**4), bytes(data))
            except BadSample:
                continue
            with warnings.catch_warnings(action="ignore"):
                assert pixels is None or np.array_equal(pixels, Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"exif": with_orientation(6)}, {"save_all": True, "append_images": [picture(21, 30)]}]
)
def test_a_webp_gives_pillows_pixels_or_fails_as_it_does(options, lossless):
    def outcome(read, data):
        with contextlib.suppress(BadSample), decoding():
            return read(open_sized(data, 10**4)).tobytes()

    draw, clean = random.Random(0), encoded(picture(21, 30).rotate(180), "WEBP", lossless=lossless, **options)
    for damage in range(200):
        data = bytearray(clean)
        data[draw.randrange(len(data))] ^= damage
        data = bytes(data)
        expected = outcome(lambda image: image.convert("RGB"), data)
        assert outcome(partial(to_rgb, data=data), data) == expected and (expected or damage)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_and_not_clipped(format):
    data = encoded(Image.fromarray(np.array([[0, 257, 0x8080, 65535]], np.uint16)), format)
    assert decode(data)[0].T.tolist() == [[0, 1, 128, 255]] * 3


def test_floats_without_an_8_bit_meaning_are_refused():
    assert decode(encoded(Image.fromarray(np.array([[0, 1]], np.float32)), "TIFF"))[0, :, 0].tolist() == [
        0,
        255,
    ]
    with pytest.raises(BadSample, match="outside 0 to 1"):
        decode(encoded(Image.fromarray(np.array([[0, 900]], np.float32)), "TIFF"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("TIFF", {})],
)
def test_exif_orientation_is_applied_or_ignored(format, options, orientation):
    image = picture(40, 56)
    stored = by_pillow(encoded(image, format, **options))
    data = encoded(image, format, exif=with_orientation(orientation), **options)
    photo = open_reader(data, True, 10**8)
    assert np.array_equal(photo.whole(), by_pillow(data))
    assert np.array_equal(photo.read((3, 5, 20, 11)), by_pillow(data)[3:23, 5:16])
    assert np.array_equal(decode(data, exif=False), stored)


@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0",
        b"Exif\0\0II*\0\xff\xff\xff\x7f",
        b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01\x12",
        b"Exif\0\0junk",
    ],
)
@pytest.mark.parametrize("progressive", [False, True])
def test_damaged_exif_does_not_lose_the_image(exif, progressive):
    clean = encoded(picture(30, 40), progressive=progressive)
    damaged = clean[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + clean[2:]
    assert np.array_equal(decode(damaged), decode(clean))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9])
def test_a_cut_off_file_is_an_error_whatever_the_crop(format, kept):
    data = encoded(picture(200, 200), format)
    with pytest.raises(BadSample):
        open_reader(data[: int(len(data) * kept)], True, 10**8).read((0, 0, 8, 8))


def test_a_thumbnails_end_marker_does_not_hide_a_cut():
    thumbnail, data = b"Exif\0\0" + encoded(picture(8, 8)), encoded(picture(200, 200))
    data = data[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    with pytest.raises(BadSample, match=r"is cut short \(5,000 bytes, no end marker\)"):
        open_reader(data[:5000], True, 10**8)


def test_a_cut_off_file_is_an_error_even_if_the_users_code_told_pillow_otherwise(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(BadSample):
        decode(encoded(picture(200, 200), "PNG")[:30000])


@pytest.mark.parametrize(("data", "message"), [(b"", "is empty"), (b"<html>404</html>", "not an image")])
def test_what_is_no_image_says_so(data, message):
    with pytest.raises(BadSample, match=message):
        decode(data)


@pytest.mark.parametrize("trailer", [b"\0", b"\xff\xda\0\x08 a video", encoded(picture(9, 9))[:-50]])
@pytest.mark.parametrize("progressive", [False, True])
def test_bytes_after_the_end_marker_are_harmless(trailer, progressive):
    data = encoded(picture(30, 40), progressive=progressive)
    assert np.array_equal(decode(data + trailer), decode(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_image_past_the_pixel_limit_is_refused(format):
    with pytest.raises(BadSample, match=r"has 40 x 30 pixels, more than max_pixels \(1,000\)"):
        open_reader(encoded(picture(30, 40), format), True, 1000)


@needs_real_data
@pytest.mark.parametrize("folder", ["jpeg-variants", "exif-orientation", "pngsuite", "photos"])
def test_real_files_decode_as_pillow_does(folder):
    paths = [
        path for path in (REAL_DATA / folder).iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")
    ]
    assert paths
    for path in paths:
        data = path.read_bytes()
        image = Image.open(path)
        if path.stem == "tm3n3p02":  # It is drawn in alpha alone.
            with pytest.raises(BadSample, match="background: 255"):
                decode(data)
            continue
        expected = np.dstack([np.asarray(image) >> 8] * 3) if image.mode.startswith("I") else by_pillow(data)
        assert np.array_equal(decode(data), expected), path
