"""Masks and boxes follow the image through built-in transforms, torchvision's and the user's own."""

import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes
from loader_server.sample.mask import Mask
from tests.transforms.reference import annotated, draws_for, transform_of, twin

CLASSES = np.random.default_rng(0).integers(1, 200, (40, 56), np.uint8)
CORNERS = np.array([[2, 3, 20, 30], [24, 10, 56, 22], [30, 28, 36, 40]], float)
PLANES = np.zeros((3, 40, 56), np.uint8)
for plane, (left, top, right, bottom) in zip(PLANES, CORNERS.astype(int), strict=True):
    plane[top:bottom, left:right] = 1
BOXES = Boxes(CORNERS, np.array([1, 2, 3]), np.array([False, True, False]), Mask(PLANES), 40, 56)
TV_BOXES = tv_tensors.BoundingBoxes(CORNERS, format="XYXY", canvas_size=(40, 56))
OBJECTS = np.ascontiguousarray(PLANES.transpose(1, 2, 0)) * np.uint8(255)
"""Object n fills channel n."""

GEOMETRY = st.sampled_from(
    [
        "RandomHorizontalFlip",
        "RandomVerticalFlip",
        {"Resize": {"size": [61, 33], "interpolation": "nearest"}},
        {"RandomResizedCrop": {"size": 37, "interpolation": "nearest"}},
        {"RandomCrop": {"size": 30, "pad_if_needed": True}},
        {"CenterCrop": [20, 70]},
        {"Pad": [3, -2, 0, 5]},
        {"RandomRotation": {"degrees": 180, "expand": True}},
        {"RandomAffine": {"degrees": 30, "translate": [0.3, 0.3], "scale": [0.7, 1.4], "shear": 15}},
        {"RandomPerspective": {"distortion_scale": 0.4, "interpolation": "nearest"}},
        {"RandomZoomOut": {"side_range": [1, 2]}},
    ]
)
RECIPES = st.lists(GEOMETRY, min_size=1, max_size=4)
SEEDS = st.integers(0, 1000)


@settings(max_examples=150)
@given(RECIPES, SEEDS, st.sampled_from([255, -100]))
def test_a_mask_moves_with_its_image_and_is_padded_with_ignore(entries, seed, ignore):
    values = CLASSES if ignore == 255 else CLASSES.astype(np.int32)
    sample = annotated(entries, np.dstack([CLASSES] * 3), Mask(values, ignore), seed)
    image = sample.image.pixels()[..., 0].astype(int)
    assert np.array_equal(sample.fields["target"].values, np.where(image == 0, ignore, image))


@settings(max_examples=150)
@given(RECIPES, SEEDS)
def test_boxes_hold_their_objects(entries, seed):
    sample = annotated(entries, OBJECTS, BOXES, seed)
    boxes, (height, width) = sample.fields["target"], sample.size
    assert (boxes.corners >= 0).all() and (boxes.corners <= (width, height) * 2).all()
    assert (boxes.corners[:, 2:] > boxes.corners[:, :2]).all()
    assert boxes.masks.values.shape == (len(boxes.labels), height, width)
    assert np.array_equal(boxes.crowds, boxes.labels == 2)
    for label, box, mask in zip(boxes.labels, boxes.corners, boxes.masks.values, strict=True):
        assert np.array_equal(mask * 255, sample.image.pixels()[..., label - 1])
        points = np.argwhere(mask)[:, ::-1] + 0.5
        assert (points >= box[:2] - 2.5).all() and (points <= box[2:] + 2.5).all()
    for gone in {1, 2, 3} - set(boxes.labels):
        assert (sample.image.pixels()[..., gone - 1] > 0).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Resize", {"size": 91}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("CenterCrop", {"size": [24, 70]}),
        ("Pad", {"padding": [1, 2, 3, 4]}),
        ("RandomRotation", {"degrees": [25, 25]}),
        ("RandomAffine", {"degrees": [10, 10], "scale": [1.2, 1.2], "shear": [5, 5, -9, -9]}),
    ],
)
def test_boxes_land_where_torchvision_puts_them(name, arguments):
    _, theirs = twin(name, **arguments)(Image.fromarray(OBJECTS), TV_BOXES)
    assert np.allclose(
        annotated([{name: arguments}], OBJECTS, BOXES).fields["target"].corners, theirs, atol=1e-3
    )


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_padding_with_pixels(mode):
    pad = {"Pad": {"padding": 5, "padding_mode": mode}}
    sample = annotated([pad], CLASSES, Mask(CLASSES, 255))
    assert np.array_equal(sample.fields["target"].values, sample.image.pixels()[..., 0])
    with pytest.raises(ServerError, match="Pad with a constant"):
        annotated([pad], OBJECTS, BOXES)


def test_smooth_transforms_blend_no_classes_and_colour_leaves_them():
    mask = Mask(np.where(CLASSES > 99, 20, 3).astype(np.uint8), 255)
    smooth = [
        {"Resize": 77},
        {"RandomRotation": {"degrees": 30, "interpolation": "bicubic"}},
        {"RandAugment": 20},
    ]
    assert set(annotated(smooth, OBJECTS, mask).fields["target"].values.flat) == {3, 20, 255}
    colour = [
        {"ColorJitter": 0.5},
        {"GaussianBlur": 5},
        {"RandomErasing": 1},
        {"RandomInvert": 1},
        "GaussianNoise",
    ]
    assert np.array_equal(annotated(colour, OBJECTS, mask).fields["target"].values, mask.values)


@pytest.mark.parametrize("ignore", [255, -1])
def test_torchvision_pads_masks_with_ignore(ignore):
    entry = {"ElasticTransform": {"alpha": 200.0, "interpolation": "nearest"}}
    sample = annotated([entry], CLASSES, Mask(CLASSES.astype(np.uint8 if ignore > 0 else np.int32), ignore))
    image = sample.image.pixels()[..., 0].astype(int)
    assert (image == 0).any() and (
        sample.fields["target"].values == np.where(image, image, ignore)
    ).mean() > 0.97


@pytest.mark.parametrize("seed", range(8))
def test_the_detection_recipe(seed):
    entries = ["RandomZoomOut", "RandomIoUCrop", "RandomHorizontalFlip", {"SanitizeBoundingBoxes": 7}]
    sample = annotated(entries, OBJECTS, BOXES, seed)
    boxes = sample.fields["target"]
    assert 3 not in boxes.labels and np.array_equal(boxes.crowds, boxes.labels == 2)
    for label, box, mask in zip(boxes.labels, boxes.corners, boxes.masks.values, strict=True):
        points = np.argwhere(sample.image.pixels()[..., label - 1])[:, ::-1]
        assert [*points.min(0), *points.max(0) + 1] == box.tolist() and mask.sum() == len(points)


def test_an_image_without_objects_passes():
    none = annotated([{"Pad": [0, 0, -55, 0]}, {"Pad": 20}], OBJECTS, BOXES).fields["target"]
    entries = [
        "RandomIoUCrop",
        {"ScaleJitter": [30, 30]},
        "SanitizeBoundingBoxes",
        "ClampBoundingBoxes",
        {"RandomRotation": 9},
    ]
    sample = annotated(entries, np.zeros((80, 41, 3), np.uint8), none)
    target = sample.fields["target"].target()
    assert target["boxes"].shape == (0, 4) and target["masks"].shape == (0, *sample.size)


def test_boxes_land_where_torchvisions_perspective_puts_them():
    transform = transform_of("RandomPerspective", p=1)
    before, after = transform.corners(40, 56, draws_for(transform.draws)[1:])
    theirs = v2.functional.perspective(TV_BOXES, before.tolist(), after.tolist())
    ours = annotated([{"RandomPerspective": {"p": 1}}], OBJECTS, BOXES).fields["target"]
    assert np.allclose(ours.corners, theirs, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_an_iou_crop_keeps_the_objects_whose_centres_are_inside(seed):
    places = np.dstack([*np.mgrid[:40, :56], CLASSES]).astype(np.uint8)
    sample = annotated([{"RandomIoUCrop": {"sampler_options": [0]}}], places, BOXES, seed)
    start, centres = sample.image.pixels()[0, 0, 1::-1], (CORNERS[:, :2] + CORNERS[:, 2:]) / 2
    inside = ((start < centres) & (centres < start + sample.size[::-1])).all(1)
    assert inside.any() and np.array_equal(sample.fields["target"].labels, BOXES.labels[inside])


def test_an_iou_crop_that_cannot_be_found_leaves_the_image():
    assert annotated([{"RandomIoUCrop": {"sampler_options": [0.99]}}], OBJECTS, BOXES).size == (40, 56)


@pytest.mark.parametrize(
    "limits", [{}, {"min_size": 12}, {"min_size": 12.5}, {"min_area": 384}, {"min_area": 385}]
)
@pytest.mark.parametrize("getter", ["default", None, "mine:labels"])
def test_sanitizing_drops_what_torchvision_drops(limits, getter):
    ours = annotated([{"SanitizeBoundingBoxes": {**limits, "labels_getter": getter}}], OBJECTS, BOXES)
    _, kept = v2.functional.sanitize_bounding_boxes(TV_BOXES, **limits)
    assert np.array_equal(ours.fields["target"].labels, BOXES.labels[kept.numpy()])
    assert np.array_equal(ours.fields["target"].masks.values, PLANES[kept.numpy()])


@pytest.mark.parametrize("name", ["RandomIoUCrop", "SanitizeBoundingBoxes"])
def test_transforms_of_boxes_need_boxes(name):
    with pytest.raises(ServerError, match=f"has no boxes for {name}"):
        annotated([name], CLASSES, Mask(CLASSES))


def test_another_box_format_reaches_the_trainer():
    entries = [{"ConvertBoundingBoxFormat": "cxcywh"}, {"RandomHorizontalFlip": 1}, "ClampBoundingBoxes"]
    assert annotated(entries, OBJECTS, BOXES).fields["target"].target()["boxes"][0].tolist() == [
        45,
        16.5,
        18,
        27,
    ]


@pytest.fixture
def base(tmp_path):
    module = """
        def both():
            return lambda image, mask: (image[::-1], mask[::-1] + 1)

        def first_object():
            return lambda image, target: (image, {key: value[:1] for key, value in target.items()})

        def careless():
            return lambda image, target: (image, {**target, "boxes": target["boxes"][:1]})

        def halve():
            return lambda image, *target: (image.reduce(2), *target) if target else image.reduce(2)

        def grey():
            return lambda image: image.convert("L")
    """
    (tmp_path / "pair_transforms.py").write_text(textwrap.dedent(module))
    return tmp_path


def own(name, annotations, base, **options):
    return annotated([{"factory": f"pair_transforms:{name}", **options}], OBJECTS, annotations, base=base)


def test_own_transforms_take_the_target_or_let_it_pass(base):
    assert np.array_equal(
        own("both", Mask(CLASSES), base, input="numpy").fields["target"].values, CLASSES[::-1] + 1
    )
    for form in "numpy", "tensor":
        assert own("first_object", BOXES, base, input=form).fields["target"].corners.tolist() == [
            [2, 3, 20, 30]
        ]
    assert own("grey", BOXES, base, image_only=True).fields["target"] is BOXES


@pytest.mark.parametrize(
    ("name", "annotations", "options", "message"),
    [
        ("grey", Mask(CLASSES), {}, "takes only an image"),
        ("halve", Mask(CLASSES), {"image_only": True}, "changed its size"),
        ("halve", Mask(CLASSES), {}, "left its mask with the shape"),
        ("careless", BOXES, {}, "as many boxes as labels"),
    ],
)
def test_own_transforms_that_lose_the_target_are_refused(name, annotations, options, message, base):
    with pytest.raises(ServerError, match=message):
        own(name, annotations, base, **options)


def test_albumentations_moves_the_mask(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    pytest.importorskip("albumentations")
    transform = {"factory": "albumentations:RandomCrop", "kwargs": {"height": 9, "width": 7}}
    sample = annotated([transform], CLASSES, Mask(CLASSES))
    assert sample.size == (9, 7) and np.array_equal(
        sample.fields["target"].values, sample.image.pixels()[..., 0]
    )
