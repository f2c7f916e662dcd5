"""The SIMD resizer works on arrays in place, whatever their strides."""

import ctypes

import numpy as np
import pytest

from loader_server.sample import resample
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded
from loader_server.sample.resample import Axis


@pytest.mark.parametrize("seed", range(4))
def test_layouts_and_pending_flips_change_no_byte(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        rows, columns, height, width = rng.integers(1, 50, 4).tolist()
        whole = rng.integers(0, 256, (rows + 3, columns + 2, rng.choice([1, 3])), np.uint8)
        view = [whole[3:, 2:], whole[::-1], whole[:, ::2], np.asfortranarray(whole)][rng.integers(4)]
        kind = rng.choice(["bilinear", "bicubic", "lanczos", "box"])
        expected = resample.resample(view.copy(), Axis(height), Axis(width), kind)
        image = LazyImage.of(Decoded(view)).resize(height, width, kind)
        for horizontal in rng.integers(0, 2, rng.integers(4)):
            image, expected = image.flip(bool(horizontal)), np.flip(expected, horizontal)
        assert np.array_equal(image.pixels(), expected)
        assert np.array_equal(image.pixels(planar=True), expected)
        assert np.array_equal(image.crop((0, 0, height, 1)).pixels().shape, expected[:, :1].shape)


@pytest.mark.parametrize("columns_first", [False, True])
def test_either_order_of_passes_is_near_pillow(columns_first):
    pixels = np.random.default_rng(0).integers(0, 256, (61, 47, 3), np.uint8)
    task = pixels, Axis(20, (3.5, 55.0)), Axis(70, None, True), "bilinear"
    ours = resample.resample(*task, columns_first=columns_first)
    assert np.abs(ours - resample._resample_with_pillow(*task).astype(int)).max() <= 2


@pytest.mark.skipif(resample.simd is None, reason="needs the SIMD resizer")
def test_a_resizer_that_misreads_pillow_is_never_used(monkeypatch, request):
    assert resample.has_simd()
    request.addfinalizer(resample.has_simd.cache_clear)
    resample.has_simd.cache_clear()
    said = []
    monkeypatch.setattr(resample, "PilImageWrapper", lambda image: ctypes.string_at(1, 1))
    monkeypatch.setattr(resample.log, "warning", said.append)
    for _ in range(2):
        assert (resample.resample(np.full((9, 9, 3), 7, np.uint8), Axis(4), Axis(4), "bilinear") == 7).all()
    assert len(said) == 1
