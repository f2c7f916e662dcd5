import io
import os
import tarfile

import pytest

from loader_server.config.reader import read_config
from loader_server.pipeline.results import Failure
from tests.cli.layouts import boxed, masked, opened, sample
from tests.cli.running import call
from tests.kit import encoded, make_folder, picture


def splits(root):
    for name, count in [("Training", 6), ("valid", 3), ("test", 4)]:
        make_folder(root / name, count)


def vehicles(root):
    for name in ("train", "bus"):
        sample(root / name / "0.jpg")


def faces(root):
    for name in ("mask", "no_mask"):
        sample(root / name / "0.jpg")


def beside_its_archive(root):
    make_folder(root / "pets", 6)
    shard(root / "pets.tar", 1)


def masks_in_splits(root):
    masked(root / "train/img", root / "train/ann", 3)
    masked(root / "val/img", root / "val/ann", 2)


def splits_in_masks(root):
    masked(root / "images/training", root / "annotations/training", 3)
    masked(root / "images/validation", root / "annotations/validation", 2)


def voc(root):
    masked(root / "VOC2012/JPEGImages", root / "VOC2012/SegmentationClass", 3)
    sample(root / "VOC2012/JPEGImages/unmasked.jpg")
    (lists := root / "VOC2012/ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("0\n1\n")
    (lists / "val.txt").write_text("2\n")


def coco(root):
    boxed(root / "train2017", root / "annotations/instances_train2017.json", 3)
    boxed(root / "val2017", root / "annotations/instances_val2017.json", 2)
    (root / "annotations/captions_train2017.json").write_text('{"images": [{"file_name": "0.jpg"}]}')


def coco_beside_images(root):
    boxed(root / "train", root / "train/_annotations.coco.json", 3)
    boxed(root / "valid", root / "valid/_annotations.coco.json", 2)


def listed(root):
    for number in range(3):
        sample(root / "images" / f"p{number}.jpg")
    (root / "labels.csv").write_text("image,label\np0,cat\np1,dog\n")


def shard(path, count):
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            for name, data in [(f"{number}.jpg", encoded(picture(40, 40))), (f"{number}.cls", b"1")]:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def shards(root):
    for name in ("train-000", "train-001", "val-000"):
        shard(root / f"{name}.tar", 2)


def parquet(root):
    pyarrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (root / "data").mkdir()
    for name in ("train", "test"):
        table = pyarrow.table({"image": [encoded(picture(40, 40))] * 2, "label": [0, 1]})
        writer.write_table(table, root / "data" / f"{name}-00000-of-00001.parquet")


LAYOUTS = {
    "classes": (lambda root: make_folder(root, 6), "image_folder", {"train": 6}),
    "flat": (lambda root: sample(root / "a.png"), "image_folder", {"train": 1}),
    "splits": (splits, "image_folder", {"train": 6, "val": 3, "test": 4}),
    "splits a level down": (lambda root: splits(root / "a"), "image_folder", {"train": 6, "val": 3, "test": 4}),
    "a class called train": (vehicles, "image_folder", {"train": 2}),
    "a class called mask": (faces, "image_folder", {"train": 2}),
    "beside its archive": (beside_its_archive, "image_folder", {"train": 6}),
    "masks": (lambda root: masked(root / "images", root / "masks"), "segmentation", {"train": 3}),
    "white masks with a suffix": (
        lambda root: masked(root / "imgs", root / "masks", suffix="_mask", ink=255), "segmentation", {"train": 3}
    ),
    "masks in splits": (masks_in_splits, "segmentation", {"train": 3, "val": 2}),
    "splits in masks": (splits_in_masks, "segmentation", {"train": 3, "val": 2}),
    "voc": (voc, "segmentation", {"train": 2, "val": 1}),
    "coco": (coco, "coco", {"train": 3, "val": 2}),
    "coco beside images": (coco_beside_images, "coco", {"train": 3, "val": 2}),
    "csv": (listed, "manifest", {"train": 2}),
    "shards": (shards, "tar", {"train": 4, "val": 2}),
    "parquet": (parquet, "parquet", {"train": 2, "test": 2}),
}  # fmt: skip


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def served():
    """The kind of source and the samples of each dataset of data.yaml."""
    sections = read_config("data.yaml").settings.datasets
    return {name: (sections[name].source["type"], data.samples()) for name, data in opened()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_config_serves_every_sample(layout, tmp_path):
    make, kind, sizes = LAYOUTS[layout]
    (root := tmp_path / "stuff").mkdir()
    make(root)
    result = call("init", "stuff")
    assert result.exit_code == 0, result.stderr
    datasets = served()
    assert [(name, k, len(samples)) for name, (k, samples) in datasets.items()] == [
        (name, kind, size) for name, size in sizes.items()
    ]
    assert not any(isinstance(sample, Failure) for _, samples in datasets.values() for sample in samples)
    assert str(tmp_path) not in (tmp_path / "data.yaml").read_text()


@pytest.mark.parametrize(
    "name", ["my photos: #1, {new}", "2024", "no", "~", "写真 😀", "a'b\"c\nd", "${HOME}"]
)
def test_any_folder_name_stays_a_name(name, tmp_path):
    make_folder(tmp_path / name, 3)
    assert call("init", tmp_path / name).exit_code == 0
    assert len(served()["train"][1]) == 3


@pytest.mark.parametrize(("size", "served_as"), [((32, 40), (3, 32, 40)), (None, (3, 224, 224))])
def test_small_images_of_one_size_keep_it(size, served_as, tmp_path):
    make_folder(tmp_path / "photos", 3, size=size)
    call("init", "photos")
    assert served()["train"][1][0][0].shape == served_as


def test_it_overwrites_nothing(tmp_path, photos):
    (tmp_path / "data.yaml").write_text("mine")
    os.symlink(tmp_path / "elsewhere", "link.yaml")
    for name in ("data.yaml", "link.yaml"):
        result = call("init", photos, "--config", name)
        assert result.exit_code == 1 and "exists already" in result.stderr
    assert (tmp_path / "data.yaml").read_text() == "mine" and not (tmp_path / "elsewhere").exists()


def test_a_folder_without_data_gets_no_config(tmp_path):
    result = call("init", tmp_path)
    assert result.exit_code == 1 and "Found no images" in result.stderr
    assert not (tmp_path / "data.yaml").exists()


def test_an_image_without_its_mask_is_named(tmp_path):
    masked(tmp_path / "set/images", tmp_path / "set/masks")
    (tmp_path / "set/masks/1.png").unlink()
    result = call("init", "set")
    assert result.exit_code == 1 and "1.jpg" in result.stderr and not (tmp_path / "data.yaml").exists()
