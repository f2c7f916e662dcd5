"""One class name has one label in every split, whatever the types of the sources."""

import itertools
import json
import logging
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.runtime import subprocesses
from loader_server.sources.coco import source as coco
from loader_server.sources.labels import classes
from loader_server.sources.segmentation import source as segmentation

WORDS = ["ant", "bee", "cat", "dog", "eel", "fly"]
NUMBERS = [str(number) for number in range(12)]
KINDS = [
    "folder",
    "manifest",
    "tar",
    "parquet",
    "named_parquet",
    "coco",
    "coco_ids",
    "segmentation",
    "python",
]
DATASET = """
class build:
    def __init__(self, classes): self.classes = classes
    def __len__(self): return len(self.classes)
    def __getitem__(self, index): return index
"""


class Sources:
    """Each method writes one sample of each name, in order, and gives the `source:` section."""

    def __init__(self, png, tar_bytes, python):
        self.image, self.tar_bytes, self.python_section = png(0), tar_bytes, python

    def _image(self, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(self.image)

    def folder(self, at, names):
        for name in names:
            self._image(f"{at}/{name}/0.png")
        return {"type": "image_folder", "root": at}

    def manifest(self, at, names):
        self._image(f"{at}.png")
        Path(f"{at}.csv").write_text("path,label\n" + "".join(f"{Path(at).name}.png,{n}\n" for n in names))
        return {"type": "manifest", "path": f"{at}.csv"}

    def tar(self, at, names):
        self._image(f"{at}.png")
        members = [(f"{n}.{kind}", name.encode()) for n, name in enumerate(names) for kind in ("png", "cls")]
        Path(f"{at}.tar").write_bytes(self.tar_bytes(members))
        return {"type": "tar", "shards": f"{at}.tar"}

    def parquet(self, at, names, metadata=None):
        self._image(f"{at}.png")
        pq.write_table(
            pa.table({"image": [b""] * len(names), "label": names}, metadata=metadata), f"{at}.parquet"
        )
        return {"type": "parquet", "files": f"{at}.parquet"}

    def named_parquet(self, at, names):
        info = json.dumps({"info": {"features": {"label": {"names": names}}}})
        return self.parquet(at, list(range(len(names))), {"huggingface": info})

    def coco(self, at, names, ids=None):
        self._image(f"{at}/0.png")
        ids = ids or [2 * n + 1 for n in range(len(names))]
        file = {
            "images": [{"id": 0, "file_name": "0.png"}],
            "categories": [{"id": n, "name": name} for n, name in zip(ids, names, strict=True)],
            "annotations": [{"image_id": 0, "category_id": n, "bbox": [0, 0, 2, 2]} for n in ids],
        }
        Path(f"{at}.json").write_text(json.dumps(file))
        return {"type": "coco", "images": at, "annotations": f"{at}.json"}

    def coco_ids(self, at, names, ids=None):
        return {**self.coco(at, names, ids), "labels": "category_id"}

    def segmentation(self, at, names, values=None):
        self._image(f"{at}/0.png")
        Image.fromarray(np.uint8([values or range(len(names))])).save(f"{at}/0_mask.png")
        return {"type": "segmentation", "images": at, "masks": at, "mask_suffix": "_mask", "classes": names}

    def python(self, at, names):
        return {**self.python_section, "kwargs": {"classes": names}}


@pytest.fixture
def make(png, tar_bytes, module, monkeypatch):
    monkeypatch.setattr(subprocesses, "_is_child", True)  # Several hundred forks would take long.
    return Sources(png, tar_bytes, module(DATASET))


def open_all(**sections):
    registry = DatasetRegistry(
        read_config({"datasets": {name: {"source": s} for name, s in sections.items()}})
    )
    return {name: registry.dataset(name).source for name in sections}


def labels(source):
    if isinstance(source, coco.CocoSource):
        return source._index.boxes(0, 4, 4).target()["labels"].tolist()
    if isinstance(source, segmentation.SegmentationSource):
        return list(range(len(source.classes)))
    if source.labels is not None:
        return source.labels.tolist()
    return list(range(source.size))


def by_name(source, kind, names):
    return dict(zip(sorted(names) if kind == "folder" else names, labels(source), strict=True))


@pytest.mark.parametrize("pool", [WORDS, NUMBERS], ids=["words", "numbers"])
@pytest.mark.parametrize("train_kind", KINDS)
def test_a_name_has_one_label_in_every_pairing(make, train_kind, pool):
    draw = random.Random(f"{train_kind}{pool}")
    for case, (val_kind, is_subset) in enumerate(itertools.product(KINDS, [True, False])):
        kinds = {"train": train_kind, "val": val_kind}
        names = {"train": draw.sample(pool, len(pool) - draw.randint(0, 2))}
        names["val"] = draw.sample(names["train"] if is_subset else pool, draw.randint(2, len(pool) - 2))
        places = {"train": f"{case}/train", "val": draw.choice([f"{case}/val", f"{case}/far/b"])}
        sections = {split: getattr(make, kinds[split])(places[split], names[split]) for split in kinds}
        sections = dict(draw.sample(list(sections.items()), 2))
        try:
            sources = open_all(**sections)
        except ServerError as error:
            assert "`classes: own`" in str(error)
            boxes = val_kind.startswith("coco")
            assert (
                val_kind in ("python", "segmentation")
                or (boxes and not train_kind.startswith("coco"))
                or (not boxes and not is_subset)
            ), (kinds, names, error)
            continue
        train, val = (by_name(sources[split], kinds[split], names[split]) for split in kinds)
        assert all(train.get(name, label) == label for name, label in val.items()), (kinds, train, val)
        assert len(set(val.values())) == len(val)
        for split, served in ("train", train), ("val", val):
            assert not sources[split].classes or all(
                sources[split].classes[n] == k for k, n in served.items()
            )
            alone = open_all(data={**sections[split], **own(kinds[split])})["data"]
            if split == "train" or labels(alone) != labels(sources[split]):
                assert (alone.fingerprint == sources[split].fingerprint) == (split == "train")


def own(kind):
    return {} if kind in ("python", "segmentation") else {"classes": "own"}


@pytest.mark.parametrize("kind", ["manifest", "tar", "parquet"])
def test_numbered_folders_and_numeric_labels(make, kind):
    folder, numeric = make.folder("a", NUMBERS), getattr(make, kind)("b", [*NUMBERS, "-1"])
    val = open_all(val=folder, train=numeric)["val"]
    assert labels(val) == [int(name) for name in sorted(NUMBERS)] and val.classes == NUMBERS
    assert labels(open_all(data={**folder, "classes": "b"}, b=numeric)["data"]) == labels(val)
    for section in numeric, {**numeric, "classes": "train"}:
        assert labels(open_all(val=section, train=folder)["val"]) == [0, 1, *range(4, 12), 2, 3, -1]
    assert open_all(val=folder)["val"].classes == sorted(NUMBERS)


def test_leading_zeros(make):
    train, val = make.folder("a", ["01", "02", "03"]), make.manifest("b", ["3", "1"])
    assert labels(open_all(train=train, val=val)["val"]) == [2, 0]
    assert labels(open_all(val=train, train=make.manifest("c", NUMBERS))["val"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("train_kind", "train", "val_kind", "val"),
    [
        ("folder", NUMBERS[:10], "manifest", NUMBERS[:5]),
        ("manifest", NUMBERS, "folder", NUMBERS[:5]),
        ("folder", WORDS, "tar", NUMBERS[:5]),
        ("coco", WORDS, "coco", WORDS[:3]),
        ("coco", WORDS[:3], "coco", WORDS),
        ("coco_ids", WORDS[:3], "coco_ids", WORDS),
    ],
)
def test_labels_that_already_agree_keep_their_fingerprint(make, train_kind, train, val_kind, val):
    train, val = getattr(make, train_kind)("a", train), getattr(make, val_kind)("b", val)
    assert open_all(train=train, val=val)["val"].fingerprint == open_all(val=val)["val"].fingerprint


@pytest.mark.parametrize(("kind", "expected"), [("coco", [3, 4, 1]), ("coco_ids", [5, 6, 1])])
def test_coco_takes_the_training_labels_and_keeps_its_ids(make, kind, expected, monkeypatch, caplog):
    monkeypatch.setattr(classes, "log", logging.getLogger("classes"))
    train = getattr(make, kind)("train", ["ant", "bee", "fly"])
    with caplog.at_level(logging.INFO):
        val = open_all(b=getattr(make, kind)("val", ["fly", "yak", "ant"], [7, 8, 9]), a=train)["b"]
    assert labels(val) == expected and [val.category_ids[label] for label in expected] == [7, 8, 9]
    assert val.category_ids[val.classes.index("bee")] == -1
    assert "b: classes are numbered as in the dataset 'a'" in caplog.text


def test_the_classes_key_of_coco(make):
    train, val = make.coco("train", ["ant", "bee", "fly"]), make.coco("val", ["ant", "fly"])
    assert labels(open_all(train=train, val={**val, "classes": "own"})["val"]) == [1, 2]
    assert labels(open_all(train={**train, "classes": "val"}, val=val)["train"]) == [1, 3, 2]
    for listed in ["fly", "x", "ant"], ["__background__", "fly", "N/A", "ant"]:
        assert labels(open_all(val={**val, "classes": listed})["val"]) == [3, 1]
    with pytest.raises(ServerError, match="'fly' is not among those of `classes:`"):
        open_all(val={**val, "classes": ["ant"]})


def test_two_coco_categories_with_one_name(make):
    train = make.coco("train", ["ant", "crane", "crane"])
    assert labels(open_all(train=train, val=make.coco("a", ["ant", "crane", "crane"]))["val"]) == [1, 2, 3]
    with pytest.raises(ServerError, match=r"two categories are named 'crane'.*classes: own"):
        open_all(train=train, val=make.coco("b", ["crane", "ant"]))


def test_unrelated_datasets_keep_their_own_labels(make):
    sections = {
        "train": make.folder("a", WORDS),
        "val": make.manifest("b", NUMBERS[:6]),
        "digits_train": make.folder("c", NUMBERS),
        "ages_test": make.manifest("d", ["5", "30"]),
        "years_test": make.folder("e", ["2019", "2020"]),
        "ranks_train": make.manifest("f", ["1", "2", "3"]),
        "boxes_train": make.coco("g", WORDS),
        "boxes_val": make.coco("h", WORDS),
        "voc_train": make.coco("i", WORDS[::-1]),
        "voc_val": make.coco("j", WORDS[::-1]),
        "faces_test": make.coco("k", ["x", "y", "ant"]),
        "masks_val": make.segmentation("l", WORDS[::-1]),
    }
    for name, source in open_all(**sections).items():
        alone = open_all(data=sections[name])["data"]
        assert (labels(source), source.fingerprint) == (labels(alone), alone.fingerprint), name


def test_the_training_set_of_the_config_comes_before_one_on_disk(make):
    make.folder("d/train", WORDS)
    sources = open_all(val=make.folder("d/val", WORDS[:2]), train=make.named_parquet("a", WORDS[::-1]))
    assert labels(sources["val"]) == [5, 4]


def test_numbered_folders_beside_the_folders_of_a_manifest_keep_their_fingerprint(make):
    make.folder("d/train", NUMBERS[:10])
    val, train = make.folder("d/val", ["0", "2"]), make.manifest("a", NUMBERS[:10])
    assert open_all(train=train, val=val)["val"].fingerprint == open_all(val=val)["val"].fingerprint


def test_numbers_go_with_numbers_before_folders(make):
    numeric, folders = make.manifest("a", NUMBERS), make.folder("b", NUMBERS)
    sources = open_all(noisy_val=make.tar("c", NUMBERS), train=numeric, digits_train=folders)
    assert labels(sources["noisy_val"]) == list(range(12))


def test_splits_that_disagree_without_a_training_set(make):
    val, test = make.folder("a", WORDS[1:]), make.manifest("b", WORDS)
    with pytest.raises(
        ServerError, match="'bee' has the label 1 in the dataset 'test', but 0 in the dataset 'val'"
    ):
        open_all(val=val, test=test)
    assert labels(open_all(val={**val, "classes": "test"}, test=test)["val"]) == [1, 2, 3, 4, 5]


def test_a_dataset_that_numbers_its_classes_itself(make):
    train, val = make.folder("a", WORDS), make.python("", WORDS[::-1])
    with pytest.raises(ServerError, match="classes: NAME"):
        open_all(train=train, noisy_val=val)
    assert labels(open_all(train={**train, "classes": "val"}, val=val)["train"]) == [5, 4, 3, 2, 1, 0]


def test_label_maps_that_disagree(make):
    train = {**make.segmentation("a", ["road", "car"], [7, 8]), "label_map": {7: 0, 8: 1}}
    val = make.segmentation("b", ["road", "car"], [7, 8])
    for wrong in val, {**val, "label_map": {7: 1, 8: 0}}:
        with pytest.raises(ServerError, match=r"mask value 7 .*`label_map`.*`classes: train`"):
            open_all(train=train, val=wrong)
        assert open_all(train=train, val={**wrong, "classes": "train"})["val"].classes == ["road", "car"]
    assert open_all(train=train, val=make.segmentation("c", ["road", "car"]))["val"].size == 1
    swapped = {**make.segmentation("d/train", ["road", "car"]), "label_map": {0: 1, 1: 0}}
    with pytest.raises(ServerError, match="mask value 0"):
        open_all(train=swapped, val=make.segmentation("d/val", ["road", "car"]))
