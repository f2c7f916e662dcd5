"""Steps with fixed parameters, against torchvision on Pillow images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from loader_server.errors import ServerError
from loader_server.sample import resample
from loader_server.sample.reader import Decoded, cut
from loader_server.transforms.table import TRANSFORMS
from tests.kit import REAL_DATA, ROOT, InProcess, folder_dataset, needs_real_data, picture
from tests.transforms.reference import applied, delivered, difference, sample_of, transform_of, twin, twins
from tests.transforms.tolerances import ROWS, measure

IMAGE = picture(37, 52)
VALIDATION = [{"Resize": {"size": 256}}, {"CenterCrop": {"size": 224}}]


def assert_within(row, images):
    _, mean, share = measure(row, images)
    assert share <= row.share and mean <= row.mean


@pytest.mark.parametrize("title", ROWS)
def test_made_up_pictures_are_within_tolerance(title):
    assert_within(
        ROWS[title], [picture(150, 201, 1), picture(177, 128, 2), picture(140, 140, 3).convert("L")]
    )


@needs_real_data
@pytest.mark.parametrize("title", ROWS)
def test_photos_are_within_tolerance(title):
    paths = sorted((REAL_DATA / "photos").iterdir())[::100]
    assert_within(ROWS[title], [Image.open(path).convert("RGB") for path in paths])


def test_the_manual_has_every_transform_and_tolerance():
    manual = (ROOT / "docs" / "transforms.md").read_text()
    assert [name for name in TRANSFORMS if f"`{name}`" not in manual] == []
    assert [title for title, row in ROWS.items() if f"| {title} | {row.levels} |" not in manual] == []


@pytest.mark.parametrize(
    "title", [title for title in ROWS if title.startswith("Resize") and "false" not in title]
)
def test_pillow_resizes_where_there_is_no_simd_resizer(title, monkeypatch):
    monkeypatch.setattr(resample, "has_simd", lambda: False)
    worst, mean, _ = measure(ROWS[title], [picture(150, 201, 1), picture(300, 280, 2).convert("L")])
    assert worst <= 1 and mean < 0.01


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=needs_real_data)])
def test_validation_from_files(real, photos):
    served = InProcess(folder_dataset(REAL_DATA / "photos" if real else photos, VALIDATION))
    indices = range(0, served.source.size, 1 if real else 5)
    for index, sample in zip(indices, served.samples(indices), strict=True):
        theirs = twins(VALIDATION)(Image.open(served.source.name(index)).convert("RGB"))
        off = difference((sample if real else sample[0]).permute(1, 2, 0), theirs)
        assert off.max() <= 2 and off.mean() < 0.3, served.source.name(index)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(8, 90), st.integers(8, 90)),
    st.sampled_from(
        [
            {"size": 20},
            {"size": [21]},
            {"size": [7, 90]},
            {"size": 20, "max_size": 31},
            {"size": None, "max_size": 40},
        ]
    ),
)
def test_resize_picks_the_same_size(shape, arguments):
    image = picture(*shape)
    assert (
        difference(
            applied(transform_of("Resize", **arguments), image), twin("Resize", **arguments)(image)
        ).max()
        <= 2
    )


@given(*[st.tuples(st.integers(1, 5000), st.integers(1, 5000))] * 2)
def test_resize_to_cover_is_the_smallest_that_covers(shape, size):
    sample = sample_of(np.broadcast_to(np.uint8(0), shape))
    transform_of("ResizeToCover", size=size)(sample, ())
    spare = np.subtract(sample.size, size)
    assert spare.min() == 0
    assert any(
        abs(np.multiply(shape, size[side] / shape[side]) - sample.size).max() <= 0.501 for side in (0, 1)
    )


@pytest.mark.parametrize("crop", ["CenterCrop", "RandomCrop"])
def test_only_the_crop_of_a_covering_resize_is_computed(crop, monkeypatch):
    photo, read = picture(60, 400), []
    entries = [{"ResizeToCover": [30, 40]}, {crop: [30, 40]}]
    monkeypatch.setattr(
        Decoded, "read", lambda _, window, shrink=1: read.append(window) or cut(np.asarray(photo), window)
    )
    ours = delivered(entries, photo).permute(1, 2, 0)
    [(_, _, rows, columns)] = read
    assert rows == 60 and columns <= 84
    whole = np.asarray(twin("Resize", size=[30, 200])(photo))
    assert min(difference(ours, whole[:, left : left + 40]).max() for left in range(161)) <= 2


@settings(max_examples=60)
@given(st.tuples(st.integers(1, 70), st.integers(1, 70)))
def test_center_crop_rounds_and_pads_alike(size):
    assert not difference(
        applied(transform_of("CenterCrop", size=size), IMAGE), twin("CenterCrop", size=size)(IMAGE)
    ).any()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("padding", [3, [3], [2, 5], [1, 0, 7, 4], [-2, 3, 4, -5], 60])
def test_pad(mode, padding):
    arguments = {"padding": padding, "padding_mode": mode, "fill": (10, 20, 30)}
    if mode == "constant" or np.min(padding) >= 0:
        theirs = twin("Pad", **arguments)(IMAGE)
    else:  # torchvision would crop by NumPy's integers, which some releases of Pillow refuse.
        theirs = twin("Pad", padding=padding, padding_mode=mode)(twin("PILToTensor")(IMAGE)).permute(1, 2, 0)
    assert not difference(applied(transform_of("Pad", **arguments), IMAGE), theirs).any()


@pytest.mark.parametrize("degrees", [0, 90, 180, -90, 360])
@pytest.mark.parametrize("expand", [False, True])
def test_quarter_turns_are_exact(degrees, expand):
    image, arguments = picture(36, 52), {"degrees": [degrees, degrees], "expand": expand}
    ours = applied(transform_of("RandomRotation", **arguments), image)
    assert not difference(ours, twin("RandomRotation", **arguments)(image)).any()


@pytest.mark.parametrize("value", [0, 200, (1, 2, 3)])
def test_erasing_fills_its_rectangle(value):
    transform = transform_of("RandomErasing", p=1, value=value)
    draws = np.random.default_rng(1).random(transform.draws).tolist()
    top, left, height, width, _ = transform.rectangle(37, 52, draws)
    expected = np.array(IMAGE)
    expected[top : top + height, left : left + width] = value
    assert height * width and np.array_equal(applied(transform, IMAGE, draws), expected)


@pytest.mark.parametrize("before", [["ToTensor"], ["ToTensor", {"Pad": {"padding": 0, "fill": 1}}]])
def test_timms_fill_is_the_same_grey_on_floats(before):
    policy = {"TimmRandAugment": "rand-n5-p1-m3-inc1-tweights"}
    assert (delivered([*before, policy], IMAGE) * 255 - delivered([policy], IMAGE)).abs().mean() < 1


EVERYTHING = [
    {"RandomRotation": {"degrees": 30, "expand": True, "interpolation": "bilinear"}},
    {"RandomAffine": {"degrees": 30, "interpolation": "bicubic"}},
    {"ColorJitter": {"brightness": 0.5, "contrast": 0.5, "saturation": 0.5, "hue": 0.5}},
    {"GaussianBlur": 23},
    {"RandAugment": {"num_ops": 30}},
    "TrivialAugmentWide",
    "AutoAugment",
    {"TimmRandAugment": {"policy": "rand-n20-mstd3", "interpolation": "random"}},
    {"TimmRandAugment": "rand-t3a"},
    {"RandomPerspective": {"distortion_scale": 1, "p": 1}},
    {"RandomPhotometricDistort": {"p": 1}},
    "RandomZoomOut",
    {"ScaleJitter": 3},
    {"RandomGrayscale": 1},
    {"RandomSolarize": 128},
    {"RandomErasing": {"p": 1, "value": "random"}},
    {"RandomResizedCrop": 5},
]


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans(), st.integers(0, 99))
def test_tiny_and_grey_images_pass_every_transform(height, width, grey, floats, seed):
    image = picture(height, width, seed).convert("L" if grey else "RGB")
    for entry in EVERYTHING:
        prefix = (
            ["ToTensor", {"Pad": {"padding": 0, "fill": 1}}]
            if floats and "RandomSolarize" not in entry
            else []
        )
        made = delivered([*prefix, entry], image, seed)
        assert len(made) == (1 if grey else 3) and made.dtype == (torch.float32 if prefix else torch.uint8)


@pytest.mark.parametrize(
    ("entry", "message"), [({"RandomCrop": 40}, "pad_if_needed"), ({"Pad": -19}, "leaves nothing")]
)
def test_an_image_too_small_for_a_transform_is_explained(entry, message):
    with pytest.raises(ServerError, match=message):
        delivered([entry], IMAGE)
