import io
import struct
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from loader_server.decode.extensions import missing_decoder
from loader_server.decode.formats import Conversion, open_reader
from loader_server.errors import BadSample, ServerError
from loader_server.pipeline.results import Failure
from tests.kit import InProcess, encoded, folder_dataset, picture

RAMP = np.linspace(0, 1, 40 * 64).reshape(40, 64)
COLOUR = np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]])


def decode(data, exif=True, **how):
    return open_reader(data, exif, 10**8, Conversion(**how)).whole()


def saved(values, extension=".png"):
    swapped = values[..., (2, 1, 0, 3)[: values.shape[2]]] if values.ndim == 3 else values
    options = {
        ".tif": [cv2.IMWRITE_TIFF_COMPRESSION, 1],
        ".jp2": [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000],
    }
    return cv2.imencode(extension, swapped, options.get(extension, []))[1].tobytes()


def deep(low, high, shape=RAMP):
    return np.rint(low + shape * (high - low)).astype(np.uint16)


def tiff(values, photometric=2, extra=(), planar=False, orientation=1):
    height, width, bands = values.shape
    body = (np.moveaxis(values, 2, 0) if planar else values).tobytes()
    strips = bands if planar else 1
    tags = {
        256: [width], 257: [height], 258: [8 * values.itemsize] * bands, 259: [1], 262: [photometric],
        273: [8 + n * len(body) // strips for n in range(strips)], 274: [orientation], 277: [bands], 278: [height],
        279: [len(body) // strips] * strips, 284: [1 + planar], 338: extra,
        339: ["uif".index(values.dtype.kind) + 1] * bands,
    }  # fmt: skip
    entries = []
    for tag, numbers in tags.items():
        packed = struct.pack(f"<{len(numbers)}H", *numbers)
        value = packed if len(packed) <= 4 else struct.pack("<I", 8 + len(body))
        body += packed
        entries += [struct.pack("<HHI4s", tag, 3, len(numbers), value)] * bool(numbers)
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


def near(pixels, expected):
    return np.abs(pixels - 255 * np.atleast_3d(expected)).max() < 1.01


def dataset(tmp_path, files, **keys):
    for number, data in enumerate(files):
        (tmp_path / f"{number:02}.png").write_bytes(data)
    return folder_dataset(tmp_path, [], **keys)


@pytest.mark.parametrize("extension", [".png", ".tif", ".pnm", ".jp2"])
@pytest.mark.parametrize("shape", [RAMP, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("limits", [(0, 1023), (0, 4095), (0, 16383), (29000, 31500)])
def test_narrow_data_in_a_16_bit_file_needs_a_range(extension, shape, limits):
    data = saved(deep(*limits, shape), extension)
    with pytest.raises(BadSample, match=rf"`range: \[{limits[0]}, {limits[1]}\]`"):
        decode(data)
    assert near(decode(data, range=limits), shape)


@pytest.mark.parametrize("extension", [".png", ".tif", ".pnm"])
def test_full_range_colour_is_what_pillow_gives(extension):
    data = saved(deep(0, 65535, COLOUR), extension)
    assert np.array_equal(decode(data), np.asarray(Image.open(io.BytesIO(data))))


def test_a_range_is_in_the_files_own_values_and_leaves_8_bits_alone():
    data = b"P5\n# 12 bits\n64 40\n4095\n" + deep(0, 4095).astype(">u2").tobytes()
    assert near(decode(data), RAMP) and near(decode(data, range=(0, 4095)), RAMP)
    assert np.array_equal(decode(encoded(picture(9, 9), "PNG"), range=(0, 4095)), picture(9, 9))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("shape", [RAMP[..., None], COLOUR], ids=["grey", "colour"])
def test_float_and_signed_tiffs_are_served_with_a_range(dtype, shape):
    data = tiff((shape * 4000 - 1000).astype(dtype), 1 + (shape is COLOUR))
    with pytest.raises(BadSample, match=r"-1000 to 3000.*range"):
        decode(data)
    assert near(decode(data, range=(-1000, 3000)), shape)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_colour_tiff_is_turned_as_any_other(orientation):
    data = tiff(deep(0, 65535, COLOUR), orientation=orientation)
    assert np.array_equal(decode(data), np.asarray(Image.open(io.BytesIO(data))))
    assert near(decode(tiff(COLOUR.astype(np.float32), orientation=orientation), exif=False), COLOUR)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("bands", "photometric"), [(4, 2), (3, 1), (13, 1)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_further_bands_are_named(dtype, bands, photometric, planar):
    data = tiff(np.ones((8, 8, bands), dtype), photometric, [0] * (bands - 2 * photometric + 1), planar)
    with pytest.raises(BadSample, match=f"has {bands} bands.*`python` source"):
        decode(data)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_further_bands_are_dropped_on_request(dtype):
    values = np.rint(np.dstack([COLOUR, RAMP]) * np.iinfo(dtype).max).astype(dtype)
    assert near(decode(tiff(values, extra=[0]), first_bands=True), COLOUR)


def test_further_pages_are_named_but_a_thumbnail_is_none():
    first = picture(40, 40)
    data = encoded(first, "TIFF", save_all=True, append_images=[first.rotate(90)] * 2)
    with pytest.raises(BadSample, match=r"has 3 pages.*pages: first"):
        decode(data)
    assert np.array_equal(decode(data, first_page=True), first)
    assert np.array_equal(
        decode(encoded(first, "TIFF", save_all=True, append_images=[first.reduce(2)])), first
    )


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("TIFF", "RGBA")])
def test_a_drawing_in_alpha_needs_a_background(format, mode, ink):
    pixels = np.full((33, 33, 4), ink, np.uint8)
    pixels[..., 3] = drawn = 255 * np.eye(33)
    image = Image.fromarray(pixels)
    data = encoded(image.quantize() if mode == "P" else image.convert(mode), format)
    with pytest.raises(BadSample, match=f"`background: {255 - ink}`"):
        decode(data)
    assert np.array_equal(decode(data, background=(255 - ink,))[..., 0], drawn if ink else 255 - drawn)


def test_a_background_is_mixed_in_as_pillow_does():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 4), np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, (9, 99, 199)), image).convert("RGB")
    assert near(decode(encoded(image, "PNG"), background=(9, 99, 199)), np.asarray(expected) / 255)
    assert np.array_equal(decode(encoded(image, "PNG")), image.convert("RGB"))


@pytest.mark.parametrize("format", ["AVIF", "JPEG2000", "TGA", "QOI", "PCX", "SGI", "DDS", "DIB", "ICO"])
def test_other_formats_are_what_pillow_gives(format):
    data = encoded(picture(32, 32), format)
    assert np.array_equal(decode(data), Image.open(io.BytesIO(data)).convert("RGB"))


def test_heic_is_read_with_its_extra(monkeypatch):
    image, heic = picture(64, 80), io.BytesIO()
    pillow_heif.from_pillow(image).save(heic)
    assert np.array_equal(decode(heic.getvalue()), np.asarray(pillow_heif.open_heif(heic)))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr("loader_server.decode.whole.missing_decoder", missing_decoder.__wrapped__)
    with pytest.raises(BadSample, match=r"loader-server\[heic\]"):
        decode(heic.getvalue())


def test_postscript_is_never_handed_to_ghostscript():
    with pytest.raises(BadSample, match="not an image"):
        decode(encoded(picture(8, 8), "EPS"))


def test_a_png_with_large_chunks_is_served_and_pillows_limit_stays():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("a", "x" * (2 << 20), zip=True)
    texts.add_itxt("b", "x" * (2 << 20), zip=True)
    data = encoded(picture(9, 9), "PNG", icc_profile=bytes(2 << 20), pnginfo=texts)
    assert np.array_equal(decode(data), picture(9, 9))
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(data))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("xmp", ['<a tiff:Orientation="6"/>', "<tiff:Orientation>8</tiff:Orientation>"])
def test_an_orientation_in_xmp_is_applied(format, xmp):
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", xmp)
    data = encoded(picture(16, 24), format, xmp=xmp.encode(), pnginfo=texts)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert decode(data).shape == (24, 16, 3) and decode(data, exif=False).shape == (16, 24, 3)


def test_a_dataset_of_narrow_files_is_refused_at_the_start(tmp_path):
    files = [saved(deep(0, 4095))] * 3
    with pytest.raises(ServerError, match=r"00.png holds uint16 values.*range"):
        InProcess(dataset(tmp_path, files))
    assert InProcess(dataset(tmp_path, files, range=[0, 4095])).samples()[0].max() == 255


@pytest.mark.parametrize("good", [1, 30])
def test_a_dark_frame_among_good_files_is_served(tmp_path, good):
    dark, bright, *_ = InProcess(
        dataset(tmp_path, [saved(deep(0, 600))] + [saved(deep(0, 65535))] * good)
    ).samples()
    assert dark.max() == 2 and bright.max() == 255


def test_a_narrow_file_among_8_bit_ones_is_refused_when_it_is_read(tmp_path):
    odd, *others = InProcess(
        dataset(tmp_path, [saved(deep(0, 4095))] + [encoded(picture(8, 8))] * 20)
    ).samples()
    assert "`range: [0, 4095]`" in odd.message and not any(isinstance(each, Failure) for each in others)


def test_the_cache_keeps_each_range_apart(tmp_path):
    wide = dataset(tmp_path, [saved(deep(0, 4095))], range=[0, 8190])
    served = InProcess(wide, 32 << 20, more={"other": wide | {"range": [0, 4095]}})
    assert served.samples()[0].max() in (127, 128)
    served.dataset = served.registry.dataset("other")
    assert served.samples()[0].max() == 255
