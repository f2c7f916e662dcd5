"""Shears and shifts along one axis have a kernel of their own."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from loader_server.sample.warp import offsets_along_axis, slide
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
def test_they_are_within_two_levels_of_pillow_on_black_and_white_noise(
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
