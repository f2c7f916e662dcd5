import os
import random

import numpy as np
import pytest

from loader_client import RemoteDataset
from loader_server.errors import ServerError
from tests.kit import InProcess, encoded, one_dataset, picture
from tests.sources.mock_store import MockStore

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")

TWO = "0 0.5 0.5 0.5 0.25\n1 0.25 0.25 0.1 0.5\n"
TWO_BOXES = [[10, 7.5, 30, 12.5], [8, 0, 12, 10]]
POSE = "0 0.5 0.5 0.5 0.5 0.5 0.4 2 0.3 0.5 1 0 0 0\n"


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Writes an image of 40 x 20 for each text, and a label file unless that is None."""
    monkeypatch.chdir(tmp_path)

    def section(*texts, split="train", files=(), transforms=(), **keys):
        written = {f"labels/{split}/{n}.txt": text for n, text in enumerate(texts) if text is not None}
        (tmp_path / "d/images" / split).mkdir(parents=True, exist_ok=True)
        for number in range(len(texts)):
            picture(20, 40, number).save(f"d/images/{split}/{number}.jpg")
        for name, text in (written | dict(files)).items():
            (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        source = {"type": "yolo", "images": str(tmp_path / "d/images" / split), **keys}
        return {"source": source, "transforms": transforms}

    return section


def column(served, key, **options):
    return [np.round(target[key].double().numpy(), 3).tolist() for _, target in served.samples(**options)]


def test_batches_are_those_of_coco(dataset, serve):
    section = dataset(TWO, None, "", labels="d/labels/train", classes=["cat", "dog"])
    with RemoteDataset(serve(one_dataset(section)).address, batch_size=3) as batches:
        [(images, targets)] = batches
        assert batches.classes == ["__background__", "cat", "dog"] and batches.category_ids == [-1, 0, 1]
    assert [image.shape for image in images] == [(3, 20, 40)] * 3
    assert list(targets[0]) == ["boxes", "labels", "area", "iscrowd", "image_id"]
    assert [t["boxes"].tolist() for t in targets] == [TWO_BOXES, [], []] and targets[1]["boxes"].shape == (
        0,
        4,
    )
    assert targets[0]["labels"].tolist() == [1, 2] and [t["image_id"] for t in targets] == [0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TWO.replace("\n", "\r\n"),
        TWO.replace("\n", "\r"),
        "\n \n" + TWO.replace("\n", " \n\n").replace(" ", " \t"),
        TWO.replace(".", ","),
        TWO.replace(".", ",").replace(" ", ";"),
        TWO.replace(" ", ", "),
        "# two\n0.0 5e-1 .5 +0.5 2.5E-01\n1.000e+00 0.25 0.25 0.1 0.5",
        TWO.replace("\n", " 0.87\n"),
        "0 0.25 0.375 0.75 0.4 0.5 0.625\n1 0.25 0.2 0.1 0.6\n",
    ],
)
def test_files_as_people_save_them(dataset, text):
    served = InProcess(dataset(text))
    assert column(served, "boxes") == [TWO_BOXES] and column(served, "labels") == [[1, 2]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 20 10 8 4", "20 is not a fraction.*pixels"),
        ("0 0.5 0.5 0.5", "4 numbers"),
        ("0 0.5 0.5 -0.1 0.5", "negative"),
        ("0 0.5 0.5 0.1 0.5 37", "no confidence"),
        ("0 0.5 0.5 nan 0.5", "not just numbers"),
        ("cat 0.5 0.5 0.1 0.5", "not just numbers"),
        ("0.5 0.5 0.1 0.5 1", "starts with 0.5"),
        ("-1 0.5 0.5 0.1 0.5", "starts with -1"),
        ("2 0.5 0.5 0.1 0.5", "class 2, but only 0 to 1"),
        ("0 0.5 0.5 0.1 0.5 1 0.5 0.5 0.1 0.5", "neither a box nor a polygon"),
        ("0 0.5\xa00.5 0.1 0.5", "not UTF-8"),
    ],
)
def test_a_faulty_line_is_named(dataset, line, cause):
    with pytest.raises(ServerError, match=f"train/1.txt, line 4: .*{cause}"):
        InProcess(dataset(TWO, f"{TWO}\n{line}".encode("latin-1"), classes=["cat", "dog"]))


def test_what_is_left_out_is_counted(dataset):
    files = {"labels/train/gone.txt": TWO, "labels/train/classes.txt": "a\nb", "labels/train/0.xml": ""}
    source = InProcess(dataset(TWO + "0 .5 .5 0 .1\n0 1.3 .5 .1 .1\n0 .5 .5 .1 .1 .9", files=files)).source
    assert source.left_out == {
        "label files that have no image": 1,
        ".xml files among the labels": 1,
        "objects whose box has no area": 1,
        "objects outside their image": 1,
        "confidences after a box (the boxes are served)": 1,
    }


def test_labels_beside_their_images(dataset):
    served = InProcess(dataset(None, None, files={"images/train/1.jpg.TXT": TWO}, labels="d/images/train"))
    assert column(served, "boxes") == [[], TWO_BOXES] and not served.source.left_out


def test_labels_of_other_images_are_refused(dataset):
    with pytest.raises(ServerError, match=r"no label file.*such as 0.txt.*names like 0_label.txt"):
        InProcess(dataset(None, files={"labels/train/0_label.txt": TWO}))


def test_polygons_give_masks(dataset):
    pytest.importorskip("pycocotools")
    (_, one), (_, none) = InProcess(dataset("0 .25 .25 .5 .25 .5 .75 .25 .75", None, masks=True)).samples()
    expected = np.zeros((1, 20, 40), np.uint8)
    expected[0, 5:15, 10:20] = 1
    assert np.array_equal(one["masks"], expected) and one["boxes"].tolist() == [[10, 5, 20, 15]]
    assert none["masks"].shape == (0, 20, 40)
    with pytest.raises(ServerError, match=r"0.txt, line 1: .*needs a polygon"):
        InProcess(dataset(TWO, masks=True))


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"data.yaml": "nc: 2\nnames: [no, '7']", "hyp.yaml": "lr: 1"}, {}),
        ({"set.yml": "\ufeffnames:\r\n  1: 7\r\n  0: no\r\n"}, {}),
        ({"labels/train/classes.txt": "\ufeffno \r\n7\r\n\r\n", "data.yaml": "names: [x]"}, {}),
        ({"obj.names": "0 no\n1 7"}, {}),
        ({"meta/list.txt": "no\n7"}, {"classes": "d/meta/list.txt"}),
        ({"a.yaml": "names: [x]", "b.yaml": "names: [y]"}, {"classes": ["no", 7]}),
    ],
)
def test_where_names_come_from(dataset, files, keys):
    assert InProcess(dataset(TWO, files=files, **keys)).source.classes == ["__background__", "no", "7"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "names: [x, y]", "classes.txt": "y\nx"}, "name different classes"),
        ({"classes.txt": "x\n\ny"}, "line 2 is empty"),
        ({"a.yaml": "names: [x, y"}, "cannot read the classes in .*a.yaml"),
        ({"a.yaml": "names: x"}, "a.yaml cannot be used: names"),
    ],
)
def test_unclear_names_are_refused(dataset, files, message):
    with pytest.raises(ServerError, match=message):
        InProcess(dataset(TWO, files=files))


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ({"classes": ["dog", "cat"]}, [2, 1]),
        ({"files": {"labels/val/classes.txt": "dog\nfox"}}, [2, 3]),
        ({}, [1, 2]),
        ({"classes": "train"}, [1, 2]),
    ],
)
def test_a_name_has_one_label_in_every_split(dataset, keys, labels):
    served = InProcess(dataset(TWO, classes=["cat", "dog"]), more={"val": dataset(TWO, split="val", **keys)})
    served.dataset = served.registry.dataset("val")
    assert column(served, "labels") == [labels]
    assert served.dataset.source.classes[:3] == ["__background__", "cat", "dog"]


def test_an_edited_label_file_is_served_on_the_next_pass(dataset):
    section = dataset(TWO, None, TWO, TWO, TWO)
    served = InProcess(section, memory=4 << 20)
    assert column(served, "labels") == [[1, 2], [], [1, 2], [1, 2], [1, 2]]
    for name, text in ("0", TWO.replace("0 ", "1 ")), ("1", TWO), ("3", "0 1 2"):
        with open(f"d/labels/train/{name}.txt", "w") as file:
            file.write(text)
    os.remove("d/labels/train/2.txt")
    assert column(served, "labels", indices=[0, 1, 2, 4], pass_count=1) == [[2, 2], [1, 2], [], [1, 2]]
    assert served.registry.counts.hits == 1 and not any(served.registry.inspect("train"))
    assert "3.txt, line 1: it has 3 numbers" in served.samples([3], pass_count=1)[0].message


def test_the_fingerprint_follows_the_objects_and_not_their_spelling(dataset):
    texts = TWO, TWO.replace("\n", "\r\n"), TWO.replace("0.1", "0.2")
    plain, respelled, moved = (InProcess(dataset(text)).source.fingerprint for text in texts)
    assert plain == respelled != moved


def test_pose_columns(dataset):
    boxes_only = InProcess(dataset(POSE, None))
    assert column(boxes_only, "boxes") == [[[10, 5, 30, 15]], []]
    assert list(boxes_only.source.left_out) == ["objects' keypoints (`keypoints: true` serves them)"]
    files = {"data.yaml": "names: [cat]\nkpt_shape: [3, 3]\nflip_idx: [0, 2, 1]"}
    flipped = InProcess(
        dataset(POSE, None, files=files, keypoints=True, transforms=[{"RandomHorizontalFlip": 1}])
    )
    assert column(flipped, "keypoints") == [[[[20, 8, 2], [0, 0, 0], [28, 10, 1]]], []]


def test_keypoints_without_visibility_are_not_taken_for_a_polygon(dataset):
    text = "0 0.7 0.7 0.2 0.2 0.65 0.7 0.75 0.75"
    with pytest.raises(ServerError, match=r"kpt_shape: \[2, 2\]"):
        InProcess(dataset(text))
    assert column(InProcess(dataset(text, kpt_shape=False)), "boxes") == [[[8, 4, 30, 15]]]
    served = InProcess(dataset(text, kpt_shape=[2, 2], keypoints=True))
    assert column(served, "keypoints") == [[[[26, 14, 2], [30, 15, 2]]]]


def test_a_yaml_outside_the_dataset_names_nothing(dataset, tmp_path):
    (tmp_path / "other.yaml").write_text("names: [x, y]")
    section = dataset(None, files={"train/0.txt": TWO}, labels="d/train")
    assert InProcess(section).source.classes == ["__background__", "0", "1"]


def test_random_boxes_in_random_spellings(dataset):
    draw, texts, expected = random.Random(0), [], []
    for _ in range(40):
        gap, point = draw.choice([(" ", "."), ("\t", ","), ("  ", ","), (",", "."), ("; ", ","), (", ", ".")])
        style, end = draw.choice(["{:g}", "{:.6f}", "{:e}"]), draw.choice(["\n", "\r\n", " \n\n"])
        boxes = [
            [draw.randint(0, 9), draw.randint(0, 9), draw.randint(10, 40), draw.randint(10, 20)]
            for _ in range(3)
        ]
        rows = [[1, (a + c) / 80, (b + d) / 40, (c - a) / 40, (d - b) / 20] for a, b, c, d in boxes]
        texts.append(end.join(gap.join(style.format(n).replace(".", point) for n in row) for row in rows))
        expected.append(boxes)
    assert column(InProcess(dataset(*texts)), "boxes") == [expected[n] for n in sorted(range(40), key=str)]


def test_on_a_web_server(dummy_aws):
    pytest.importorskip("aiohttp")
    with MockStore() as store:
        store.files |= {f"images/train/{name}.jpg": encoded(picture(20, 40)) for name in ("a b", "c")}
        store.files |= {"labels/train/a b.txt": TWO.encode(), "data.yaml": b"names: [cat, dog]"}
        served = InProcess(
            {"source": {"type": "yolo", "images": f"{store.root('http')}/images/train"}}, 4 << 20
        )
        assert column(served, "boxes") == [TWO_BOXES, []] and served.source.classes[1:] == ["cat", "dog"]
        store.files["labels/train/a b.txt"] = b"1 0.5 0.5 1 1"
        assert column(served, "labels", pass_count=1) == [[2], []]
        store.shutdown()
