import copy
import json

import numpy as np
import pytest
import torch

from loader_client import RemoteDataset
from loader_server.errors import ServerError
from tests.kit import REAL_DATA, InProcess, needs_real_data, one_dataset, picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")

SQUARE = [[2, 3, 12, 3, 12, 8, 2, 8]]
COCO = {
    "annotations": [
        {"id": 1, "image_id": 30, "category_id": 7, "bbox": [2, 3, 10, 5], "segmentation": SQUARE},
        {"id": 2, "image_id": 10, "category_id": 3, "bbox": [20, 15, 99, 99], "segmentation": [[1, 1, 2, 2]]},
        {
            "id": 3,
            "image_id": 30,
            "category_id": 3,
            "bbox": [5, 5, 0, 4],
            "segmentation": [[5, 5, 5, 9, 5, 7]],
        },
        {
            "id": 4,
            "image_id": 30,
            "category_id": 3,
            "bbox": [1, 0, 1, 20],
            "iscrowd": 1,
            "segmentation": {"size": [20, 30], "counts": [20, 20, 560]},
        },
    ],
    "images": [{"id": n, "file_name": f"sub\\{n}.jpg", "height": 20, "width": 30} for n in (30, 10, 20)],
    "categories": [{"id": 7, "name": "zèbre"}, {"id": 3, "name": "car"}],
}


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "sub").mkdir()
    for number in 10, 20, 30:
        picture(20, 30, number).save(tmp_path / "sub" / f"{number}.jpg")

    def section(transforms=(), edit=lambda coco: None, **keys):
        edit(coco := copy.deepcopy(COCO))
        (tmp_path / "coco.json").write_text(json.dumps(coco, ensure_ascii=False), "utf-8-sig")
        source = {"type": "coco", "images": str(tmp_path), "annotations": str(tmp_path / "coco.json"), **keys}
        return {"source": source, "transforms": transforms}

    return section


def targets_of(section, **options):
    return [target for _, target in InProcess(section, **options).samples()]


def test_batches_are_lists_for_torchvisions_models(dataset, serve):
    with RemoteDataset(serve(one_dataset(dataset(["ToTensor"]))).address, batch_size=3) as batches:
        [(images, targets)] = batches
        assert batches.classes == ["__background__", "car", "zèbre"] and batches.category_ids == [-1, 3, 7]
        assert batches.image_ids == [10, 20, 30] and batches.paths[1].endswith("/sub/20.jpg")
    assert type(images) is list and [(i.shape, i.dtype) for i in images] == [((3, 20, 30), torch.float32)] * 3
    assert [t["image_id"] for t in targets] == [10, 20, 30]
    assert [t["boxes"].tolist() for t in targets] == [[[20, 15, 30, 20]], [], [[2, 3, 12, 8]]]
    assert [t["labels"].tolist() for t in targets] == [[1], [], [2]] and targets[2]["area"].tolist() == [50]
    empty = targets[1]
    assert (empty["boxes"].shape, empty["boxes"].dtype, empty["labels"].dtype) == (
        (0, 4),
        torch.float32,
        torch.int64,
    )


def test_masks_and_crowds(dataset):
    pytest.importorskip("pycocotools")
    line, empty, two = targets_of(dataset(masks=True, crowds="keep"))
    expected = np.zeros((2, 20, 30), np.uint8)
    expected[0, 3:8, 2:12] = expected[1, :, 1] = 1
    assert two["iscrowd"].tolist() == [0, 1] and np.array_equal(two["masks"], expected)
    assert (empty["masks"].shape, empty["masks"].dtype) == ((0, 20, 30), torch.uint8)
    assert line["masks"].shape == (1, 20, 30) and not line["masks"].any()


def test_a_crop_drops_what_it_cuts_away_with_or_without_a_cache(dataset):
    served = InProcess(dataset([{"Pad": [0, 0, -15, 0]}, {"RandomHorizontalFlip": 1}]), memory=4 << 20)
    for _ in range(2):
        boxes = [target["boxes"] for _, target in served.samples()]
        assert [b.shape for b in boxes] == [(0, 4), (0, 4), (1, 4)] and boxes[2].tolist() == [[3, 3, 13, 8]]
    assert served.registry.counts.misses == 3


def test_category_ids_as_labels(dataset):
    served = InProcess(dataset(labels="category_id"))
    assert [target["labels"].tolist() for _, target in served.samples()] == [[3], [], [7]]
    assert served.source.classes[7] == "zèbre" and served.source.category_ids[2:4] == [-1, 3]


def test_category_zero_is_not_the_background(dataset):
    def edit(coco):
        coco["categories"][0]["id"] = coco["annotations"][0]["category_id"] = 0

    assert targets_of(dataset(edit=edit))[2]["labels"].tolist() == [1]
    with pytest.raises(ServerError, match="label 0 is the background"):
        InProcess(dataset(edit=edit, labels="category_id"))


def test_text_ids_and_no_annotations(dataset):
    def edit(coco):
        del coco["annotations"]
        coco["images"] = [{"id": "b", "file_name": "./sub/10.jpg"}]

    [target] = targets_of(dataset(edit=edit))
    assert target["image_id"] == "b" and target["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.pop("images"), "not a COCO detection file"),
        (lambda c: c.update(images=[]), "lists no images"),
        (lambda c: c["images"][0].pop("file_name"), "has no 'file_name'"),
        (lambda c: c["images"][0].update(id=10), "id 10 to more than one image"),
        (lambda c: c["categories"][0].update(id=3), "id 3 to more than one category"),
        (lambda c: c["annotations"][1].pop("bbox"), "annotation 2 of image 10 .* no 'bbox'"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, -3, 4]), r"\[x, y, width, height\]"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, float("nan"), 4]), r"\[x, y, width, height\]"),
        (lambda c: c["annotations"][1].update(image_id=99), "the image 99, which it does not list"),
        (lambda c: c["annotations"][1].update(category_id=9), "the category 9, which it does not list"),
        (lambda c: c["annotations"][1].pop("category_id"), "without image_id and category_id"),
        (lambda c: c["annotations"][1].pop("segmentation"), "no segmentation"),
        (lambda c: c["annotations"][1].update(segmentation=[[0, 0, 1, 1, 1e12, 0]]), "pixels away"),
        (lambda c: c["annotations"][3]["segmentation"].update(counts=[1, 2]), "do not add up"),
        (lambda c: [image.update(file_name="x.jpg") for image in c["images"]], "are not there"),
    ],
)
def test_a_faulty_file_is_refused(edit, message, dataset):
    pytest.importorskip("pycocotools")
    with pytest.raises(ServerError, match=f"coco.json.*{message}"):
        InProcess(dataset(edit=edit, masks=True))


def test_a_file_that_is_cut_short_or_absent(dataset, tmp_path):
    section = dataset()
    (tmp_path / "coco.json").write_text('{"images": [')
    with pytest.raises(ServerError, match=r"coco.json is not JSON.*line 1"):
        InProcess(section)
    with pytest.raises(ServerError, match=r"cannot read .*other.json"):
        InProcess(dataset(annotations="other.json"))


def test_sizes_that_disagree_name_both_files(dataset):
    failure, _, _ = InProcess(dataset(edit=lambda c: c["images"][1].update(height=30, width=20))).samples()
    assert all(part in failure.message for part in ("10.jpg is 30 x 20", "coco.json says 20 x 30", "exif"))


def test_the_fingerprint_follows_the_boxes(dataset):
    edits = (
        lambda c: None,
        lambda c: c["images"].reverse(),
        lambda c: c["annotations"][0].update(bbox=[1, 1, 1, 1]),
    )
    plain, reordered, moved = (InProcess(dataset(edit=edit)).source.fingerprint for edit in edits)
    assert plain == reordered != moved


@needs_real_data
def test_real_annotations_equal_those_of_pycocotools():
    path = str(REAL_DATA / "coco" / "instances.json")
    coco = pytest.importorskip("pycocotools.coco").COCO(path)
    source = {"type": "coco", "images": str(REAL_DATA / "coco" / "images"), "annotations": path}
    served = InProcess({"source": {**source, "masks": True, "crowds": "keep"}})
    targets = [target for _, target in served.samples()]
    assert [target["image_id"] for target in targets] == sorted(coco.imgs)
    assert any(t["iscrowd"].any() for t in targets) and any(t["boxes"].shape == (0, 4) for t in targets)
    for target in targets:
        objects = coco.imgToAnns[target["image_id"]]
        assert [served.source.category_ids[n] for n in target["labels"]] == [
            o["category_id"] for o in objects
        ]
        for theirs, box, mask in zip(objects, target["boxes"], target["masks"], strict=True):
            x, y, width, height = theirs["bbox"]
            assert np.allclose(box, [x, y, x + width, y + height], atol=0.02)
            assert np.array_equal(mask, coco.annToMask(theirs))


def test_mostly_crowds_are_refused_until_the_config_settles_it(dataset):
    def edit(coco):
        for annotation in coco["annotations"]:
            annotation["iscrowd"] = 1

    with pytest.raises(ServerError, match=r"4 of its 4 objects as crowds.*`crowds: keep`"):
        InProcess(dataset(edit=edit))
    assert [len(t["boxes"]) for t in targets_of(dataset(edit=edit, crowds="keep"))] == [1, 0, 2]
    assert InProcess(dataset(edit=edit, crowds="drop")).source.left_out.total() == 4


def test_what_is_left_out_is_counted(dataset):
    def edit(coco):
        coco["annotations"] += [{"image_id": 20, "category_id": 3, "bbox": [x, 1, 2, 2]} for x in (30, 1)]

    assert InProcess(dataset(edit=edit)).source.left_out == {
        "objects marked as crowds (`crowds: keep` serves them)": 1,
        "objects whose box has no area": 1,
        "objects outside their image": 1,
    }


@pytest.mark.parametrize("bbox", [[0, 0, 0, 0], [], None])
def test_a_box_without_area_is_taken_from_its_outline(dataset, bbox):
    pytest.importorskip("pycocotools")

    def edit(coco):
        coco["annotations"][0]["bbox"] = coco["annotations"][3]["bbox"] = bbox

    assert targets_of(dataset(edit=edit, crowds="keep"))[2]["boxes"].tolist() == [
        [2, 3, 12, 8],
        [1, 0, 2, 20],
    ]
