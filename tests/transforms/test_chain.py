"""Whole lists: floats, erasing, views, and the path for many small images at once."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_server.errors import ServerError
from loader_server.sample.field import Planes
from loader_server.transforms.chain import Chain, split_prefix
from tests.kit import AUGMENT, MEAN, NORMALIZE, STD, InProcess, as_tensor, folder_dataset, picture
from tests.transforms.reference import delivered, draws_for, sample_of, transforms_of, twins

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

IMAGE = picture(40, 56)
SCALED = {"ToDtype": {"dtype": "float32", "scale": True}}
UNSCALED = {"ToDtype": {"dtype": "float32"}}
BYTES = {"ToDtype": {"dtype": "uint8", "scale": True}}
BIG_MEAN = {"Normalize": {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}}
FLIP = {"RandomHorizontalFlip": {"p": 1}}
RESIZE = {"Resize": {"size": 24}}
BLUR = {"GaussianBlur": {"kernel_size": 5, "sigma": 1}}
BRIGHTER = {"ColorJitter": {"brightness": [1.3, 1.3]}}
TURN = {"RandomRotation": {"degrees": [90, 90]}}
EXACT, LEVEL = 1e-5, 1.01 / 255 / min(STD)


def travels_as_uint8(entries):
    chain = Chain(transforms_of(*entries))
    return isinstance(chain(sample_of(IMAGE), draws_for(chain.draws))["image"], Planes)


@pytest.mark.parametrize(
    ("entries", "tolerance", "narrow"),
    [
        (["PILToTensor"], 0, True),
        (["ToTensor"], EXACT, True),
        (["ToTensor", NORMALIZE], EXACT, True),
        (["ToImage", BYTES, FLIP, SCALED, NORMALIZE, "ToPureTensor"], EXACT, True),
        (["ToImage", UNSCALED, BIG_MEAN], EXACT, True),
        (["ToImage", "ConvertImageDtype", NORMALIZE, NORMALIZE], 1e-4, True),
        (["ToImage", {"ToDtype": {"dtype": "float16", "scale": True}}], 1e-3, True),
        (["ToImage", {"ToDtype": {"dtype": "bfloat16", "scale": True}}], 1e-2, True),
        (["Grayscale", "ToTensor", {"Normalize": {"mean": [0.5], "std": [0.5]}}], 0.01, True),
        ([{"Compose": {"transforms": [FLIP, "ToTensor", NORMALIZE]}}], EXACT, True),
        (["ToTensor", RESIZE, FLIP, {"Pad": {"padding": 2}}, NORMALIZE], 2 * LEVEL, True),
        (["ToTensor", BRIGHTER, BLUR, NORMALIZE], 2 * LEVEL, True),
        (["ToTensor", NORMALIZE, RESIZE, FLIP], 2 * LEVEL, True),
        (["ToTensor", NORMALIZE, {"Pad": {"padding": 3}}, RESIZE, FLIP, BLUR], 1e-4, False),
        (["ToTensor", NORMALIZE, {"CenterCrop": {"size": 50}}], EXACT, False),
        (["ToTensor", NORMALIZE, TURN], EXACT, False),
        (["ToTensor", NORMALIZE, {"Grayscale": {"num_output_channels": 3}}], 1e-3, False),
        (["ToTensor", {"Pad": {"padding": 3, "fill": 0.5}}, BRIGHTER, NORMALIZE], 2 * LEVEL, False),
        (["ToTensor", {"RandomSolarize": {"threshold": 0.5, "p": 1}}, NORMALIZE], EXACT, False),
        (["ToTensor", {"RandomApply": {"transforms": [NORMALIZE], "p": 1}}], EXACT, False),
        (["ToTensor", NORMALIZE, {"Pad": {"padding": 3, "fill": -2}}], 1e-5, False),
        (["ToImage", {"ToDtype": {"dtype": "bfloat16"}}, {"Pad": {"padding": 1, "fill": 2}}], 0, False),
        (["ToImage", {"ToDtype": {"dtype": "float64", "scale": True}}, NORMALIZE, TURN], EXACT, False),
        (["ToTensor", BYTES, FLIP], 0, True),
        (["ToTensor", "ToPILImage", FLIP, "ToTensor"], LEVEL, True),
    ],
)
def test_transforms_that_make_floats_stand_anywhere(entries, tolerance, narrow):
    theirs = twins(entries)(IMAGE).as_subclass(torch.Tensor)
    torch.testing.assert_close(delivered(entries, IMAGE), theirs, rtol=0, atol=tolerance)
    assert travels_as_uint8(entries) == narrow


@pytest.mark.parametrize("name", ["RandomPerspective", "RandomZoomOut"])
def test_a_negative_fill_is_for_floats(name):
    entry = {name: {"p": 1, "fill": -9}}
    assert delivered([NORMALIZE, entry], picture(30, 40)).min() == -9
    with pytest.raises(ServerError, match="is uint8 where `fill` is negative"):
        delivered([entry], picture(30, 40))


def test_normalize_alone_scales_first():
    assert torch.equal(delivered([NORMALIZE], IMAGE), delivered(["ToTensor", NORMALIZE], IMAGE))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([BIG_MEAN], "run from 0 to 1"),
        (["ToTensor", FLIP, BIG_MEAN], "run from 0 to 1"),
        ([UNSCALED, NORMALIZE], "run from 0 to 255"),
        ([NORMALIZE, BRIGHTER], "at ColorJitter, which would clip"),
        ([UNSCALED, "RandAugment"], "at RandAugment, which would clip"),
        ([NORMALIZE, TURN, BRIGHTER], "at ColorJitter, which would clip"),
        (["ToTensor", {"RandomSolarize": 128}], "Divide that by 255"),
        ([{"RandomSolarize": 0.5}], "Multiply that by 255"),
        (["Grayscale", NORMALIZE], "one channel at Normalize"),
        (["Grayscale", {"RandomErasing": {"p": 1, "value": [1, 2, 3]}}], "one channel at RandomErasing"),
        ([{"RandomApply": {"p": 1, "transforms": [{"Views": {"transforms": [FLIP]}}]}}], "Move Views out"),
    ],
)
def test_values_that_do_not_fit_the_scale_are_refused(entries, message):
    with pytest.raises(ServerError, match=message):
        delivered(entries, IMAGE)


@pytest.mark.parametrize(
    ("before", "value", "after", "expected", "narrow"),
    [
        ([NORMALIZE], 0, ["ToPureTensor"], [0, 0, 0], True),
        ([NORMALIZE], [-1, 0.5, 2], [], [-1, 0.5, 2], True),
        (["ToTensor"], 0, [NORMALIZE], -np.divide(MEAN, STD), True),
        (["ToTensor"], 0.5, [NORMALIZE], (0.5 - np.array(MEAN)) / STD, False),
        ([NORMALIZE], 0, [{"Pad": 0}], [0, 0, 0], False),
    ],
)
def test_erasing_fills_floats(before, value, after, expected, narrow):
    entries = [*before, {"RandomErasing": {"p": 1, "value": value}}, *after]
    erased = delivered(entries, IMAGE)
    changed = ((erased - delivered([NORMALIZE], IMAGE)).abs() > 1e-4).any(0)
    rows, columns = changed.nonzero().T
    rectangle = erased[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    assert rectangle[0].numel() >= 0.02 * 40 * 56
    assert np.allclose(rectangle, np.reshape(expected, (3, 1, 1)), atol=1e-5)
    assert travels_as_uint8(entries) == narrow


@pytest.mark.parametrize("after", [[], [{"Pad": 0}]])
def test_erasing_with_normal_noise(after):
    erasing = {"RandomErasing": {"p": 1, "value": "random", "scale": [0.3, 0.3], "ratio": [1, 1]}}
    erased = delivered([NORMALIZE, erasing, *after], IMAGE)
    noise = erased[(erased - delivered([NORMALIZE], IMAGE)).abs() > 1e-5]
    assert len(noise) == 3 * 26 * 26 and abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1


def test_views_differ_and_repeat(photos):
    served = InProcess(folder_dataset(photos, [{"Views": {"count": 3, "transforms": AUGMENT}}, NORMALIZE]))
    (views, _), (again, _) = served.samples([4]) + served.samples([4])
    assert [(view.shape, view.dtype) for view in views] == [((3, 32, 32), torch.float32)] * 3
    assert len({view.numpy().tobytes() for view in views}) == 3
    assert all(map(torch.equal, views, again))


@pytest.mark.parametrize("before", [[RESIZE], ["ToTensor"], ["ToTensor", {"Pad": {"padding": 1, "fill": 1}}]])
def test_each_view_is_its_list_alone(before):
    each = [[FLIP], [{"CenterCrop": 8}, "Grayscale"], [BLUR, NORMALIZE]]
    views = delivered([*before, {"Views": {"each": each}}, "ToTensor"], IMAGE)
    for view, entries in zip(views, each, strict=True):
        alone = delivered([*before, *entries, "ToTensor"], IMAGE)
        torch.testing.assert_close(view, alone, rtol=0, atol=LEVEL / 4)


STACKABLE = st.sampled_from(
    [
        "RandomHorizontalFlip",
        "RandomVerticalFlip",
        BYTES,
        {"Pad": {"padding": [1, 2, 3, 0], "fill": [1, 2.5, 3.7]}},
        {"Pad": {"padding": 9, "padding_mode": "reflect"}},
        {"Pad": {"padding": 9, "padding_mode": "symmetric"}},
        {"RandomCrop": {"size": [4, 5], "padding": 2, "padding_mode": "edge"}},
        {"RandomCrop": {"size": 9, "pad_if_needed": True, "fill": 7}},
    ]
)


@settings(max_examples=80)
@given(st.lists(STACKABLE, max_size=4), st.sampled_from([1, 3]), st.integers(1, 8), st.integers(1, 8))
def test_a_stack_gives_the_same_bytes_as_one_by_one(entries, channels, height, width):
    chain, random = Chain(transforms_of(*entries)), np.random.default_rng(0)
    images, draws = (
        random.integers(0, 256, (5, height, width, channels), np.uint8),
        random.random((5, chain.draws)),
    )
    singly = [
        chain(sample_of(image), row.tolist())["image"].pixels
        for image, row in zip(images, draws, strict=True)
    ]
    assert chain.stackable and np.array_equal(chain.on_stack(images.copy(), draws), singly)


def test_the_cache_changes_no_byte(photos):
    jitter = {"ColorJitter": {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}}
    view = [*AUGMENT, jitter, "RandAugment", {"GaussianBlur": 23}, {"RandomErasing": 1}]
    dataset = folder_dataset(photos, [{"Views": {"transforms": view}}])
    fresh, cached = InProcess(dataset), InProcess(dataset, memory=8 << 20)
    expected = [torch.stack(views) for views, _ in fresh.samples(range(20))]
    for _ in range(2):
        assert all(map(torch.equal, expected, [torch.stack(views) for views, _ in cached.samples(range(20))]))


@pytest.mark.parametrize(
    ("entries", "prefix"),
    [
        (["ToImage", BYTES, RESIZE, {"CenterCrop": 8}, SCALED, FLIP], ["ToDtype", "Resize", "CenterCrop"]),
        (["ToImage", BYTES, *AUGMENT], []),
        ([{"Compose": [RESIZE, BLUR, FLIP]}], ["Resize", "GaussianBlur"]),
        ([RESIZE, {"GaussianBlur": 3}], ["Resize"]),
    ],
)
def test_what_is_cached(entries, prefix):
    assert [type(transform).__name__ for transform in split_prefix(transforms_of(*entries))[0]] == prefix


def test_no_transforms_give_the_image():
    assert torch.equal(delivered([], IMAGE), as_tensor(IMAGE))
