"""Config transforms on what a user's Dataset returns."""

import dataclasses
import sys
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_server.pipeline.results import Failure
from tests.cli.running import call, write_config
from tests.kit import AUGMENT, NORMALIZE, InProcess, as_tensor, folder_dataset, one_dataset, picture

PHOTO = picture(30, 40)
CLASSES = np.kron(np.arange(12).reshape(3, 4) * 20, np.ones((10, 10))).astype(np.uint8)
RESIZE, FLIP = {"Resize": {"size": [21, 52]}}, {"RandomHorizontalFlip": {"p": 1}}
RESIZED = torch.from_numpy(np.array(Image.fromarray(CLASSES).resize((52, 21), Image.Resampling.NEAREST)))
Pair = namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Record:
    image: object
    label: int


def transformed(sample, transforms, **options):
    """The sample from a Dataset that keeps it, and so gives the same object each time."""
    module = sys.modules["kept_sample"] = types.ModuleType("kept_sample")
    module.build = lambda: [sample]
    source = {"type": "python", "factory": "kept_sample:build", "optimize": "none", **options}
    try:
        pipeline = InProcess({"source": source, "transforms": transforms})
    finally:
        del sys.modules["kept_sample"]
    pipeline.samples()
    return pipeline.samples()[0]


def boxes(rows, format="XYXY"):
    return tv_tensors.BoundingBoxes(rows, format=format, canvas_size=(30, 40))


@pytest.mark.parametrize(
    "transforms",
    [[*AUGMENT, NORMALIZE], [{"Resize": 24}, {"CenterCrop": 20}], [{"Views": {"transforms": AUGMENT}}]],
)
def test_the_same_pixels_as_the_built_in_source(module, photos, transforms):
    text = "from torchvision.datasets import ImageFolder as build"
    ours = InProcess(
        {"source": module(text, root=str(photos)) | {"optimize": "none"}, "transforms": transforms}
    )
    theirs = InProcess(folder_dataset(photos, transforms))
    for (image, label), (expected, number) in zip(
        ours.samples([0, 50]), theirs.samples([0, 50]), strict=True
    ):
        torch.testing.assert_close(image, expected, rtol=0, atol=0)
        assert label == number


@pytest.mark.parametrize("form", [lambda image: image, np.array, as_tensor, tv_tensors.Image])
@pytest.mark.parametrize(
    ("wrap", "find"),
    [
        (lambda image: image, lambda sample: sample),
        (lambda image: Pair(image, 3), lambda sample: sample.label == 3 and sample.image),
        (lambda image: Record(image, 3), lambda sample: sample.label == 3 and sample.image),
        (
            lambda image: [
                "a",
                {"ids": torch.ones(1, 77), "x": (None, image), "attention_mask": torch.ones(9)},
            ],
            lambda sample: sample[0] == "a" and sample[1]["ids"].shape == (1, 77) and sample[1]["x"][1],
        ),
    ],
)
def test_an_image_of_any_type_in_any_place(form, wrap, find):
    assert torch.equal(find(transformed(wrap(form(PHOTO)), [FLIP])), as_tensor(PHOTO).flip(-1))


def test_floats_that_a_stand_in_has_deferred_are_transformed_too(module):
    source = module(
        """
        from PIL import Image
        from torchvision.transforms import ToTensor
        def pixels(): return Image.fromarray(np.arange(60, dtype="u1").reshape(4, 5, 3))
        class build:
            def __len__(self): return 1
            def __getitem__(self, index): return ToTensor()(pixels()), ToTensor()(pixels().convert("L"))
    """,
    )
    sections = [
        {"source": source | {"optimize": each, "parts": {1: "mask"}}, "transforms": [FLIP]}
        for each in ("none", "exact")
    ]
    torch.testing.assert_close(*(InProcess(section).samples() for section in sections), rtol=0, atol=0)


def test_floats_go_on_from_where_the_dataset_left_them():
    image = as_tensor(PHOTO) / 255
    expected = v2.Normalize(**NORMALIZE["Normalize"])(image.flip(-1))
    torch.testing.assert_close(transformed((image, 1), [FLIP, NORMALIZE])[0], expected)


@pytest.mark.parametrize(
    ("key", "mask", "parts"),
    [
        (1, tv_tensors.Mask(CLASSES), {}),
        (1, tv_tensors.Mask(CLASSES[None] > 100), {}),
        (1, Image.fromarray(CLASSES).convert("P"), {}),
        (1, torch.from_numpy(CLASSES).long(), {}),
        (1, CLASSES.astype(np.int16), {}),
        ("mask", Image.fromarray(CLASSES), {}),
        (1, Image.fromarray(CLASSES).convert("RGB"), {1: "mask"}),
        (1, CLASSES[..., None].astype(np.float32), {1: "mask"}),
    ],
)
def test_a_mask_follows_unblended_and_keeps_its_type(key, mask, parts):
    result = transformed({0: PHOTO, key: mask}, [RESIZE, {"ColorJitter": 0.5}, NORMALIZE], parts=parts)
    untouched = transformed({0: PHOTO, key: mask}, [])[key]
    assert (type(result[key]), result[key].dtype, result[key].ndim) == (
        type(untouched),
        untouched.dtype,
        untouched.ndim,
    )
    expected = RESIZED > 100 if untouched.dtype == torch.bool else RESIZED
    assert result[0].shape == (3, 21, 52) and (torch.as_tensor(result[key]).squeeze() == expected).all()


def test_a_pair_of_images_moves_alike_and_the_kept_one_stays():
    sample = {"pair": [PHOTO, np.array(PHOTO)], "small": PHOTO.resize((4, 4))}
    result = transformed(sample, AUGMENT, parts={"pair": "image", "small": "keep"})
    assert torch.equal(*result["pair"]) and result["pair"][0].shape == (3, 32, 32)
    assert torch.equal(result["small"], as_tensor(sample["small"]))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 34), st.integers(0, 24)), max_size=4), st.booleans(), st.data())
def test_boxes_follow_as_in_torchvision_and_their_rows_stay_aligned(corners, with_captions, data):
    rows = boxes(torch.tensor([[x, y, 6.0, 6.0] for x, y in corners]).view(-1, 4), "XYWH")
    masks = torch.zeros(len(rows), 30, 40, dtype=torch.bool)
    for mask, (x, y) in zip(masks, corners, strict=True):
        mask[y : y + 6, x : x + 6] = True
    target = {
        "boxes": rows,
        "labels": torch.arange(len(rows)) + 5,
        "masks": tv_tensors.Mask(masks),
        "image_id": 7,
    }
    target |= {"scores": torch.ones(len(rows))} if with_captions else {}
    size = data.draw(st.sampled_from([10, 20, 30]))
    _, ours = transformed((PHOTO, target), [{"CenterCrop": size}, FLIP])
    steps = [v2.CenterCrop(size), v2.RandomHorizontalFlip(1)]
    _, theirs = v2.Compose(steps if with_captions else [*steps, v2.SanitizeBoundingBoxes()])(PHOTO, target)
    visible = theirs["boxes"][:, 2:].min(1).values > 0
    assert torch.equal(ours["boxes"][visible], theirs["boxes"][visible]) and not ours["boxes"][~visible].any()
    assert (ours["boxes"].format, ours["boxes"].canvas_size) == (rows.format, (size, size))
    assert all(torch.equal(ours[key], theirs[key]) for key in ("labels", "masks")) and ours["image_id"] == 7


POINTS = [[[3, 4], [35, 25]], [[20, 10], [12, 18]]]


def points(rows=POINTS, dtype=torch.float32):
    return tv_tensors.KeyPoints(rows, dtype=dtype, canvas_size=(30, 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    "steps",
    [
        {"Resize": {"size": [21, 52]}, "RandomHorizontalFlip": {"p": 1}},
        {"CenterCrop": {"size": 20}, "Pad": {"padding": [1, 2, 3, 4]}, "RandomVerticalFlip": {"p": 1}},
        {"RandomAffine": {"degrees": [30, 30], "scale": [0.8, 0.8]}, "ColorJitter": {"brightness": 0.5}},
        {"CenterCrop": {"size": 20}, "ClampKeyPoints": {}},
    ],
)
def test_keypoints_follow_as_in_torchvision(steps, dtype):
    image, ours = transformed((PHOTO, points(dtype=dtype)), [{name: keys} for name, keys in steps.items()])
    _, theirs = v2.Compose([getattr(v2, name)(**keys) for name, keys in steps.items()])(PHOTO, points())
    assert (type(ours), ours.dtype, tuple(ours.canvas_size)) == (type(theirs), dtype, image.shape[1:])
    assert (ours - theirs).abs().max() <= (0.001 if dtype.is_floating_point else 0.501)


def test_keypoints_beside_boxes_keep_their_rows():
    target = {
        "boxes": boxes([[0, 0, 4, 4], [12, 9, 22, 20]]),
        "labels": torch.tensor([3, 4]),
        "eyes": points(),
    }
    _, result = transformed((PHOTO, target), [{"CenterCrop": 20}])
    assert result["boxes"].tolist() == [[0, 0, 0, 0], [2, 4, 12, 15]]
    assert result["eyes"][1].tolist() == [[10, 5], [2, 13]]


def test_keypoints_are_never_moved_as_a_mask():
    pytest.importorskip("albumentations")
    flip = {"factory": "albumentations:HorizontalFlip", "kwargs": {"p": 1}}
    assert "needs its tv_tensors.KeyPoints back" in transformed((PHOTO, points(POINTS[0])), [flip]).message


def test_a_dropped_box_takes_its_rows_along():
    target = {
        "boxes": boxes([[0, 0, 2, 2], [5, 5, 25, 25]]),
        "labels": np.array([3, 4]),
        "area": torch.ones(2),
    }
    _, result = transformed((PHOTO, target), [{"SanitizeBoundingBoxes": {"min_size": 5}}])
    assert [result[key].tolist() for key in target] == [[[5, 5, 25, 25]], [4], [400]]


@pytest.mark.parametrize(
    ("sample", "parts", "message"),
    [
        ((PHOTO, Image.fromarray(CLASSES)), {}, "either may be a mask.*parts: {0: image, 1: mask}"),
        ({"x": np.array(PHOTO), "y": PHOTO}, {}, "pixels at 'x' and at 'y'"),
        ((tv_tensors.Image(PHOTO), CLASSES), {}, "either may be a mask"),
        ((PHOTO.convert("P"), Image.fromarray(CLASSES)), {}, "either may be a mask"),
        ((PHOTO, PHOTO.resize((8, 9))), {0: "image", 1: "image"}, "40 x 30, but '1' is 8 x 9.*keep"),
        ((PHOTO, tv_tensors.Mask(CLASSES[:9])), {}, "'1' is 40 x 9.*nearest"),
        ((PHOTO.resize((8, 9)), boxes([[0, 0, 1, 1]])), {}, "canvas_size"),
        ((PHOTO, torch.ones(1, 4)), {}, "numbers at '1'.*BoundingBoxes"),
        ({"image": PHOTO, "bbox": [1, 2, 3, 4]}, {}, "numbers at 'bbox.0'"),
        ((PHOTO, torch.ones(30, 40)), {}, "parts: {1: mask}"),
        ((PHOTO.convert("RGBA"), 1), {}, r'mode RGBA.*convert\("RGB"\)'),
        (torch.ones(30, 40, 3), {}, "first in a tensor"),
        ((torch.ones(5), 1), {}, "no image"),
        ((PHOTO, 1), {"maks": "mask"}, "no part 'maks'.*0, 1"),
        ((PHOTO, "text"), {1: "mask"}, "no mask at '1': that is a str"),
    ],
)
def test_what_is_unclear_is_refused_and_never_replaced(sample, parts, message):
    result = transformed(sample, [FLIP], parts=parts)
    assert isinstance(result, Failure) and not result.replaceable
    with pytest.raises(ValueError, match=message):
        raise ValueError(result.message)


def test_numbers_need_not_follow_transforms_that_move_nothing():
    image, table = transformed((PHOTO, torch.ones(2, 4)), [{"ColorJitter": 0.3}, NORMALIZE])
    assert image.dtype == torch.float32 and torch.equal(table, torch.ones(2, 4))


def test_check_and_preview(module, tmp_path):
    source = module("""
        from PIL import Image
        def build():
            return [(Image.new("RGB", (30 + n, 40), "red"), Image.new("P", (30 + n, 40), 1)) for n in range(4)]
    """)
    config = write_config(tmp_path, one_dataset({"source": source, "transforms": AUGMENT}, workers=1))
    checked = call("check", "--config", config)
    assert checked.exit_code == 0 and "all [3, 32, 32]" in checked.stdout, checked.output
    assert call("preview", "--config", config, "--out", tmp_path / "sheet.png").exit_code == 0
    assert (255, 0, 0) in {
        colour for _, colour in Image.open(tmp_path / "sheet.png").convert("RGB").getcolors(1 << 20)
    }
