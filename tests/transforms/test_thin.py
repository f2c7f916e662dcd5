"""A thin image that is enlarged and then cropped costs no more than its crop."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_server.sample import image as lazy_image
from loader_server.sample import mask, remap
from loader_server.sample.boxes import Boxes
from loader_server.sample.mask import Mask
from tests.kit import InProcess, folder_dataset, picture
from tests.transforms.reference import annotated, difference

RESIZE, CROP = {"Resize": 256}, {"RandomCrop": 224}
FLIPS = [{"RandomHorizontalFlip": 1}, {"RandomVerticalFlip": 1}]
RECIPES = {
    "crop": [RESIZE, CROP],
    "centre": [RESIZE, {"CenterCrop": 300}],
    "two resizes": [RESIZE, {"Resize": 300}, CROP],
    "flips": [*FLIPS, RESIZE, *FLIPS, CROP],
    "padding": [RESIZE, {"Pad": 9}, {"RandomCrop": {"size": 224, "padding": 4, "padding_mode": "reflect"}}],
    "nearest": [{"Resize": {"size": 256, "interpolation": "nearest"}}, CROP],
    "aliased": [{"Resize": {"size": 256, "antialias": False}}, CROP],
    "resized crop": [RESIZE, {"RandomResizedCrop": 224}],
}


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    root = tmp_path_factory.mktemp("thin")
    picture(1, 4000).save(root / "wide.png")
    picture(4000, 1).save(root / "tall.jpg")
    return root


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("recipe", [*RECIPES, "views"])
def test_only_the_crop_is_made_and_no_cache_changes_it(thin, recipe):
    views = [RESIZE, {"Pad": 1}, {"Views": {"transforms": [CROP]}}]
    dataset = folder_dataset(thin, RECIPES.get(recipe, views), max_pixels=4000)  # So more would be refused.
    plain, cached = InProcess(dataset), InProcess(dataset, memory=10**9)
    passes = [each.samples() for each in (plain, cached, cached)]
    for samples in zip(*passes, strict=True):
        first, *others = (torch.stack(list(sample)) for sample in samples)
        assert first.shape[-1] in (224, 300) and all(torch.equal(first, other) for other in others)
    assert cached.registry.memory.used < 10**6


@pytest.mark.parametrize("recipe", RECIPES)
def test_masks_and_boxes_cost_no_more_either(recipe, peak):
    image, planes = np.zeros((1, 4000), np.uint8), np.ones((2, 1, 4000), np.uint8)
    corners = np.array([[0.0, 0, 4000, 1], [0, 0, 1, 1]])
    boxes = Boxes(corners, np.array([1, 2]), np.zeros(2, bool), Mask(planes), 1, 4000)
    done = annotated(RECIPES[recipe], image, Mask(planes[0], 255))
    assert done.fields["target"].values.shape == done.image.pixels().shape[:2]
    if recipe != "padding":  # Boxes cannot be reflected.
        target = annotated(RECIPES[recipe], image, boxes).fields["target"].target()
        assert target["labels"].tolist() == [1] and target["masks"].shape == (1, *done.size)
    assert peak() < 20e6


@pytest.mark.parametrize(
    "transforms",
    [
        [RESIZE],
        [RESIZE, {"Resize": {"size": [8, 8]}}],
        [RESIZE, {"RandomRotation": 10}, CROP],
        [RESIZE, {"GaussianBlur": 3}, CROP],
        [{"Resize": {"size": 256, "interpolation": "bicubic", "antialias": False}}, CROP],
    ],
)
def test_what_needs_the_whole_enlargement_is_refused(thin, transforms):
    for failure in InProcess(folder_dataset(thin, transforms)).samples():
        assert "1,024,000" in failure.message and "more than max_pixels (200,000,000)" in failure.message
        assert failure.replaceable


_PADS = st.fixed_dictionaries({
    "padding": st.lists(st.integers(0, 30), min_size=4, max_size=4),
    "padding_mode": st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    "fill": st.just([7, 80, 200]),
})  # fmt: skip


@settings(max_examples=120)
@given(
    size=st.sampled_from([(1, 40), (50, 2), (3, 70)]),
    kind=st.sampled_from(["bilinear", "bicubic", "nearest"]),
    between=st.lists(st.sampled_from(FLIPS) | _PADS.map(lambda pad: {"Pad": pad}), max_size=3),
    again=st.booleans(),
    seed=st.integers(0, 999),
)
def test_deferred_geometry_equals_the_same_done_whole(size, kind, between, again, seed):
    def resize(times):  # Odd factors leave no pixel's centre on a tie.
        return {"Resize": {"size": min(size) * times, "interpolation": kind}}

    transforms = [resize(5), *[resize(15)] * again, *between, {"RandomCrop": 5}]
    image = np.asarray(picture(*size, seed))
    whole = annotated(transforms, image, Mask(image[..., 0], 255), seed)
    expected = whole.image.pixels()
    with pytest.MonkeyPatch.context() as patch:
        for module in (remap, lazy_image, mask):
            patch.setattr(module, "SMALL_PIXELS", 25)
        assert annotated(transforms[:-1], image, None).image.stretched
        deferred = annotated(transforms, image, Mask(image[..., 0], 255), seed)
        assert difference(deferred.image.pixels(), expected).max() <= (0 if kind == "nearest" else 2)
        assert np.array_equal(deferred.fields["target"].values, whole.fields["target"].values)
