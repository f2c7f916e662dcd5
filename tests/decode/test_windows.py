"""A window must hold the same bytes whether it is decoded alone or cut from the whole image."""

import functools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from loader_server.decode.formats import open_reader
from loader_server.decode.self_check import check_window_decoder
from loader_server.errors import BadSample
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import SHRINKS, Decoded, cut, shrunk
from loader_server.sample.resample import REACH
from tests.kit import REAL_DATA, encoded, needs_real_data, picture


def opened(data):
    return open_reader(data, True, 10**8)


def random_window(draw, height, width):
    top, left = draw.randrange(height), draw.randrange(width)
    return top, left, draw.randint(1, height - top), draw.randint(1, width - left)


def check_windows(photo, draw, shrinks=(1,), count=8):
    for shrink in shrinks:
        whole = photo.whole(shrink)
        assert whole.shape == (shrunk(photo.height, shrink), shrunk(photo.width, shrink), 3)
        for _ in range(count):
            window = random_window(draw, *whole.shape[:2])
            assert np.array_equal(photo.read(window, shrink), cut(whole, window)), (window, shrink)


def test_pillows_wheel_offers_window_decoding():
    assert check_window_decoder()


@settings(max_examples=200)
@given(
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    subsampling=st.integers(0, 2),
    mode=st.sampled_from(["RGB", "RGB", "L"]),
    options=st.sampled_from([{}, {"progressive": True}, {"restart_marker_blocks": 5}, {"optimize": True}]),
    orientation=st.integers(1, 8),
    seed=st.integers(0, 999),
)
def test_windows_are_bit_exact(height, width, subsampling, mode, options, orientation, seed):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = picture(height, width, seed).convert(mode)
    photo = opened(encoded(image, subsampling=subsampling, exif=exif, **options))
    shrinks = [shrink for shrink in SHRINKS if shrink <= min(height, width)]
    check_windows(photo, random.Random(seed), shrinks)


@needs_real_data
def test_windows_of_real_files_are_bit_exact():
    draw = random.Random(0)
    for path in sorted((REAL_DATA / "jpeg-variants").iterdir()):
        check_windows(opened(path.read_bytes()), draw, count=20)
    for path in sorted((REAL_DATA / "photos").iterdir())[::3]:
        check_windows(opened(path.read_bytes()), draw, count=3)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}])
def test_damage_is_never_fatal_and_is_met_the_same_way_on_every_path(options):
    clean, draw, outcomes = encoded(picture(70, 90), **options), random.Random(1), set()
    for _ in range(600):
        data = bytearray(clean)
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(2, draw.choice([700, len(data) - 2]))] = draw.choice(
                [0xFF, draw.randrange(256)]
            )
        try:
            photo = open_reader(bytes(data), True, 10**5)
            whole = photo.whole()
        except BadSample:
            outcomes.add("refused")
            continue
        outcomes.add("served")
        window = random_window(draw, photo.height, photo.width)
        assert np.array_equal(photo.read(window), cut(whole, window))
    assert outcomes == {"refused", "served"}


def test_one_files_tables_never_leak_into_the_next():
    standard = encoded(picture(40, 40))
    without_tables = standard[: standard.index(b"\xff\xc4")] + standard[standard.index(b"\xff\xda") :]
    opened(encoded(picture(40, 40, 1), optimize=True)).whole()
    assert np.array_equal(opened(without_tables).whole(), opened(standard).whole())


@functools.cache
def large_image():
    return picture(253, 301).resize((2405, 2003), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_scaled_decoding_of_a_large_photo_stays_near_the_full_decode(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = opened(encoded(large_image(), exif=exif, quality=92))
    full, asked, read = Image.fromarray(photo.whole()), [], photo.read
    photo.read = lambda window, shrink=1: asked.append(shrink) or read(window, shrink)
    for top, left, side in [(0, 0, 2003), (101, 203, 1001), (55, 77, 500), (900, 800, 300)]:
        ours = LazyImage.of(photo).crop((top, left, side, side)).resize(112, 112, "bilinear").pixels()
        exact = full.crop((left, top, left + side, top + side)).resize((112, 112), Image.Resampling.BILINEAR)
        error = np.abs(ours.astype(int) - np.asarray(exact))
        assert error.mean() < 0.6
        assert error.max() <= 16
    assert asked == [8, 4, 2, 1]


def test_photos_up_to_4_megapixels_are_never_scaled():
    assert not opened(encoded(large_image().crop((0, 0, 2000, 2000)))).scalable


@settings(max_examples=150)
@given(
    size=st.tuples(st.integers(1, 120), st.integers(1, 120)),
    resized=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    kind=st.sampled_from(sorted(REACH)),
    seed=st.integers(0, 999),
)
def test_resizing_gives_the_same_bytes_from_a_file_as_from_its_pixels(size, resized, kind, seed):
    photo, draw = opened(encoded(picture(*size, seed))), random.Random(seed)
    window, part = random_window(draw, *size), random_window(draw, *resized)
    for crop in (part, (0, 0, *resized)):
        ours, cached = (
            LazyImage.of(each).crop(window).resize(*resized, kind).crop(crop).pixels()
            for each in (photo, Decoded(photo.whole()))
        )
        assert ours.shape == (*crop[2:], 3)
        assert np.array_equal(ours, cached)
