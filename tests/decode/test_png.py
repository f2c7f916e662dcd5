"""The fast PNG decoder gives Pillow's bytes, or leaves the file to Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from loader_server.decode.formats import open_reader
from loader_server.decode.png import decode_png


def png(mode, rng, **options):
    height, width = rng.integers(1, 40, 2)
    image = Image.fromarray(rng.integers(0, 256, (height, width, 4), np.uint8).cumsum(1, np.uint8))
    image = image.convert("RGB").convert(mode) if mode == "P" else image.convert(mode)
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_the_common_kinds_equal_pillow(mode):
    rng = np.random.default_rng(0)
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 30000))
    transparent = {} if mode == "RGBA" else {"transparency": (1, 2, 3) if mode == "RGB" else 3}
    for options in [{}, {"optimize": mode != "P"}, {"pnginfo": gamma}, transparent] * 5:
        data = png(mode, rng, **options)
        dated = data[:-12] + chunk(b"tEXt", b"date:create\0today") + data[-12:]
        assert np.array_equal(decode_png(data), by_pillow(data))
        assert np.array_equal(decode_png(dated), by_pillow(data))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_a_damaged_file_never_gives_other_pixels_than_pillow(mode):
    rng = np.random.default_rng(1)
    for _ in range(150):
        data = bytearray(png(mode, rng))
        place = rng.integers(24, len(data))
        if rng.random() < 0.3:
            del data[place:]
        else:
            data[place] ^= 1 << rng.integers(8)
        if (pixels := decode_png(bytes(data))) is not None and b"IDAT" in data[:place]:
            assert np.array_equal(pixels, by_pillow(data))


def test_an_orientation_after_the_pixels_is_applied():
    data, exif = png("RGB", np.random.default_rng(2)), Image.Exif()
    exif[0x0112] = 3
    turned = data[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]
    assert np.array_equal(open_reader(turned, True, 10_000).whole(), by_pillow(data)[::-1, ::-1])
