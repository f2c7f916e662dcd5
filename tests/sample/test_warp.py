"""The ways in which a warp saves work."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from loader_server.sample.warp import affine, offsets_along_axis, slide, warp
from tests.transforms.reference import difference


@settings(max_examples=300)
@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    channels=st.sampled_from([1, 3]),
    kind=st.sampled_from(["bilinear", "bicubic"]),
    across=st.booleans(),
    shears=st.booleans(),
    seed=st.integers(0, 10**6),
)
def test_shears_and_shifts_are_within_two_levels_of_pillow_on_noise(
    size, channels, kind, across, shears, seed
):
    random = np.random.default_rng(seed)
    pixels, fill = random.integers(0, 2, (*size, channels), np.uint8) * 255, (9, 99, 199)[:channels]
    slope, shift = shears * random.uniform(-2, 2), random.normal(0, 4)
    back = (1, slope, shift, 0, 1, 0) if across else (1, 0, 0, slope, 1, shift)
    image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
    theirs = image.transform(
        image.size, Image.Transform.AFFINE, back, Image.Resampling[kind.upper()], fillcolor=fill
    )
    assert difference(slide(pixels, *offsets_along_axis(back, *size), kind, fill), theirs).max() <= 2


@settings(max_examples=200)
@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    canvas=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    channels=st.sampled_from([1, 3]),
    dtype=st.sampled_from([np.uint8, np.float32]),
    seed=st.integers(0, 10**6),
)
def test_a_filtered_warp_covers_what_a_nearest_one_does(size, canvas, channels, dtype, seed):
    random, pixels = np.random.default_rng(seed), np.full((*size, channels), 200, dtype)
    matrix = affine((3, 3), random.uniform(0, 360), random.normal(0, 5, 2), random.uniform(0.2, 2))
    smooth, plain = (warp(pixels, matrix, *canvas, kind, (9,)) for kind in ("bilinear", "nearest"))
    assert difference(smooth, plain).max() <= 1
