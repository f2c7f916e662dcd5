"""A transform acts on every field of a sample by its type, with one draw of its parameters."""

import numpy as np
import pytest

from loader_server.sample.field import Value
from loader_server.sample.image import LazyImage
from loader_server.sample.mask import Mask
from loader_server.sample.reader import Decoded
from loader_server.sample.sample import Sample
from loader_server.transforms.chain import Chain
from tests.transforms.reference import draws_for, transforms_of

LABELS = np.random.default_rng(0).integers(1, 200, (40, 50), np.uint8)


def outputs(entries, seed, masks=()):
    images = {name: LazyImage.of(Decoded(np.dstack([LABELS] * 3))) for name in ("left", "right")}
    sample = Sample({**images, **{name: Mask(LABELS) for name in masks}, "text": Value("a caption")})
    chain = Chain(transforms_of(*entries))
    return chain(sample, draws_for(chain.draws, seed))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "entries",
    [
        [{"RandomCrop": {"size": 32, "padding": 3}}, "RandomHorizontalFlip", {"RandomRotation": 40}],
        [{"factory": "torchvision.transforms.v2:RandomZoomOut", "kwargs": {"p": 1}}, "RandomVerticalFlip"],
    ],
    ids=["built-in", "torchvision's"],
)
def test_several_images_and_masks_share_one_geometry(entries, seed):
    result = outputs(entries, seed, masks=("objects", "parts"))
    planes = [result[name].pixels[..., 0] for name in ("left", "right")]
    planes += [result[name].array for name in ("objects", "parts")]
    assert all(np.array_equal(plane, planes[0]) for plane in planes) and planes[0].shape != LABELS.shape
    assert result["text"] == "a caption"


def test_views_and_colours_reach_each_image_and_leave_text_alone():
    result = outputs([{"Views": {"transforms": [{"ColorJitter": 0.9}]}}], 0)
    (first, second), (same, _) = result["left"], result["right"]
    assert np.array_equal(first.pixels, same.pixels) and not np.array_equal(first.pixels, second.pixels)
    assert result["text"] == "a caption"


@pytest.mark.parametrize("kind", ["bicubic", "lanczos"])
def test_a_crop_of_an_enlargement_is_right_where_pixel_centres_coincide(kind):
    pixels = np.random.default_rng(0).integers(64, 192, (40, 40, 3), np.uint8)
    enlarged = LazyImage.of(Decoded(pixels)).resize(200, 200, kind)
    whole = enlarged.pixels().astype(int)
    for start in range(20):
        part = enlarged.crop((start, 19 - start, 11, 150)).pixels()
        assert np.abs(part - whole[start : start + 11, 19 - start : 169 - start]).max() <= 2
