"""COCO's keypoints and boxes, through built-in, torchvision's, users' and Albumentations' transforms."""

import json

import numpy as np
import pytest
from PIL import Image

from loader_server.cli.check.annotations import tallies
from loader_server.cli.preview.parts import conversions, find_parts
from loader_server.cli.preview.sheet import Card, caption, colour, draw_sheet
from loader_server.errors import ServerError
from loader_server.sample.sample import Sample
from loader_server.sources.detection.flips import partner_table
from tests.kit import InProcess

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")

NAMES = ["nose", "left_eye", "right_eye"]
OBJECTS = [((10, 10), 1), ((70, 20), 2), ((40, 50), 3)]
"""Where each begins, and its category. Its nose is red, its left eye green and its right eye blue."""
OFFSETS = np.array([[12, 20], [20, 6], [4, 6]])
FLIP = {"RandomHorizontalFlip": 1}
CODE = """
def torchvision():
    from torchvision.transforms import v2
    steps = v2.RandomCrop((60, 50)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()
    return v2.Compose([*steps, v2.RandomVerticalFlip(), v2.Resize((90, 75))])

def albumentations(**params):
    import albumentations as A
    from albumentations.pytorch import ToTensorV2
    steps = [A.RandomCrop(60, 50), A.PadIfNeeded(90, 90), A.HorizontalFlip(), A.D4(), A.Rotate(30), ToTensorV2()]
    return A.Compose(steps, **params)
"""


@pytest.fixture
def dataset(tmp_path, module):
    pixels, annotations = np.zeros((80, 100, 3), np.uint8), []
    for (left, top), category in OBJECTS:
        points = np.add(OFFSETS, (left, top))
        for channel, (x, y) in enumerate(points):
            pixels[y - 4 : y + 4, x - 4 : x + 4, channel] = 80 * category
        outline = [left, top, left + 24, top, left + 24, top + 24, left, top + 24]
        annotations.append(
            {"image_id": 1, "category_id": category, "bbox": [left, top, 24, 24], "segmentation": [outline]}
            | {"keypoints": np.column_stack([points, [2, 2, 1]]).ravel().tolist()}
        )
    Image.fromarray(pixels).save(tmp_path / "a.png")
    name = module(CODE)["factory"].partition(":")[0]

    def section(transforms=(), names=NAMES, edit=lambda annotations: None, **keys):
        edit(edited := json.loads(json.dumps(annotations)))
        categories = [{"id": n, "name": f"c{n}", "keypoints": names} for n in (1, 2, 3)]
        images = [{"id": n, "file_name": "a.png"} for n in (1, 2)]
        file = {"images": images, "annotations": edited, "categories": categories}
        (tmp_path / "a.json").write_text(json.dumps(file))
        source = {"type": "coco", "images": ".", "annotations": "a.json", "keypoints": True, **keys}
        return {"source": source, "transforms": json.loads(json.dumps(transforms).replace("CODE", name))}

    return section


def first_target(section):
    return InProcess(section).samples([0])[0][1]


ALBUMENTATIONS_PARAMS = {
    "bbox_params": {"format": "yolo", "label_fields": ["class_labels"], "min_visibility": 0.2},
    "keypoint_params": {"format": "yx"},
}
RECIPES = {
    "built in": [{"RandomCrop": [60, 50]}, "RandomHorizontalFlip", {"Pad": 9}, "RandomVerticalFlip"],
    "warp": [{"Resize": [120, 150]}, {"RandomAffine": {"degrees": 180, "translate": [0.3, 0.3]}}, FLIP],
    "perspective": [{"Resize": [120, 150]}, {"RandomPerspective": {"p": 1}}, FLIP],
    "detection": ["RandomZoomOut", "RandomIoUCrop", {"SanitizeBoundingBoxes": 9}, "RandomHorizontalFlip"],
    "a user's": [{"factory": "CODE:torchvision"}],
    "albumentations": [{"factory": "CODE:albumentations"}],
    "its params": [{"factory": "CODE:albumentations", "kwargs": ALBUMENTATIONS_PARAMS}],
    "one of its steps": [
        {"ConvertBoundingBoxFormat": "xywh"},
        {"factory": "albumentations:Transpose"},
        {"ConvertBoundingBoxFormat": "xyxy"},
    ],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_keypoints_stay_on_their_pixels_with_their_boxes_and_their_side(dataset, recipe):
    pytest.importorskip("albumentations")
    pytest.importorskip("pycocotools")
    section = dataset(RECIPES[recipe], masks=True)
    served, cached, seen, swapped = InProcess(section), InProcess(section, memory=4 << 20), 0, 0
    for epoch in range(16):
        (image, target), (_, empty) = served.samples(epoch=epoch)
        assert empty["keypoints"].shape == (0, 3, 3) and empty["masks"].shape[0] == 0
        assert np.array_equal(cached.samples(epoch=epoch)[0][1]["keypoints"], target["keypoints"])
        columns = (target[key].numpy() for key in ("labels", "boxes", "masks", "keypoints"))
        for label, box, mask, points in zip(*columns, strict=True):
            assert not points[points[:, 2] == 0].any()
            channels = {}
            for number in np.flatnonzero(points[:, 2]):
                x, y = points[number, :2].astype(int)
                near = np.s_[..., max(0, y - 2) : y + 3, max(0, x - 2) : x + 3]
                colour = image.numpy()[near].max((1, 2))
                channels[number] = colour.argmax()
                assert abs(colour.max() - 80 * label) < 30 and mask[near].any()
                assert box[0] - 2 <= x <= box[2] + 2 and box[1] - 2 <= y <= box[3] + 2
                assert points[number, 2] == (1 if colour.argmax() == 2 else 2)
            if len(channels) == 3:  # Whichever way it is turned, a face has its left eye on the same side.
                (ax, ay), (bx, by) = points[1:, :2] - points[0, :2]
                assert ax * by < ay * bx
                seen, swapped = seen + 1, swapped + (channels[1] == 2)
    assert seen > 3 and swapped


def test_a_flip_swaps_sides_and_a_crop_takes_visibility_away(dataset):
    target = first_target(dataset([{"Pad": [-20, 0, -40, 0]}, FLIP]))
    assert target["labels"].tolist() == [1, 3]
    assert target["keypoints"].tolist() == [
        [[38, 30, 2], [0, 0, 0], [30, 16, 2]],
        [[8, 70, 2], [16, 56, 1], [0, 56, 2]],
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["LShoulder", "Neck", "RShoulder"],
        ["eye.l", "tail", "eye.r"],
        ["lefteye", "lip", "righteye"],
        ["Left Ear 1", "x", "right-ear-1"],
    ],
)
def test_sides_are_found_in_names(names):
    assert partner_table([names], 3, None).tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("names", [["1", "2", "3"], ["nose", "left_eye", "right_ear"], []])
def test_names_that_cannot_be_paired_refuse_a_flip_until_pairs_are_given(dataset, names):
    assert first_target(dataset(names=names))["keypoints"].shape == (3, 3, 3)
    assert "flip_pairs" in InProcess(dataset([FLIP], names)).samples([0])[0].message
    for pairs, xs in ([], [78, 70, 86]), ([names[1:] or [1, 2]], [78, 86, 70]):
        assert first_target(dataset([FLIP], names, flip_pairs=pairs))["keypoints"][0, :, 0].tolist() == xs


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"flip_pairs": [[1, 3]]}, "has 3, which is no keypoint"),
        ({"flip_pairs": [[0, 1], [1, 2]]}, "two partners"),
        ({"names": NAMES[:2]}, "names 2 keypoints for 'c1', but gives one such object 3"),
        ({"edit": lambda a: a[0]["keypoints"].pop()}, "x, y and a visibility"),
        ({"names": [], "edit": lambda a: [each.pop("keypoints") for each in a]}, "has no keypoints"),
    ],
)
def test_faulty_keypoints_are_refused(dataset, keys, message):
    with pytest.raises(ServerError, match=message):
        InProcess(dataset(**keys))


@pytest.mark.filterwarnings("ignore:Got processor for bboxes")
def test_albumentations_filters_as_its_params_say(dataset):
    pytest.importorskip("albumentations")
    kwargs = {"transforms": [], "bbox_params": {"format": "coco", "min_area": 100}}
    section = dataset(
        [{"factory": "albumentations:Compose", "kwargs": kwargs}],
        keypoints=False,
        edit=lambda a: a[1].update(bbox=[1, 1, 5, 5]),
    )
    assert first_target(section)["labels"].tolist() == [1, 3]


def test_check_counts_them_and_preview_draws_them(dataset):
    served = InProcess(dataset(edit=lambda annotations: annotations[1].pop("keypoints")))
    assert tallies(Sample({"target": served.source.boxes(0, 80, 100)}))["target"].keypoints == {1: 3, 3: 3}
    parts = find_parts(served.samples([0])[0], conversions([]))
    assert len(parts.images) == 1 and caption(parts, []) == "3 boxes, 6 keypoints"
    sheet = np.asarray(draw_sheet("", [Card(parts, "", "")], []))
    # The noses, which are 40 rows and 30 columns apart.
    rows, columns = np.nonzero((sheet == colour(0)).all(2))
    assert np.allclose([np.ptp(rows), np.ptp(columns)], np.multiply([40, 30], 1.28) + 4, atol=2)


@pytest.mark.parametrize("keys", [{}, {"keypoints": False, "masks": True}])
def test_a_reflected_border_in_albumentations_is_refused(dataset, keys):
    pytest.importorskip("albumentations")
    pytest.importorskip("pycocotools")
    kwargs = {"min_height": 200, "min_width": 200, "border_mode": 4}
    section = dataset([{"factory": "albumentations:PadIfNeeded", "kwargs": kwargs}], **keys)
    assert "border_mode" in InProcess(section).samples([0])[0].message
