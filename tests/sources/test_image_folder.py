import logging
import os
import shutil
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from loader_server.errors import ServerError
from loader_server.runtime import logs
from loader_server.sources.names import Names
from tests.kit import InProcess, folder_dataset


def folder(root, **options):
    return {"type": "image_folder", "root": root, **options}


def listed(source, root):
    return [os.path.relpath(source.name(index), root) for index in range(source.size)]


part = st.text("aB1 -_é", min_size=1, max_size=2)


@settings(max_examples=40)
@given(
    st.sets(st.tuples(st.lists(part, min_size=1, max_size=3).map(tuple), st.sampled_from([".jpg", ".PNG"])))
)
def test_order_and_labels_are_image_folders(paths):
    with tempfile.TemporaryDirectory() as root:
        for parts, suffix in {*paths, (("a",), ".jpg"), (("z",), ".jpg")}:
            Path(root, *parts).mkdir(parents=True, exist_ok=True)
            Path(root, *parts, parts[-1] + suffix).touch()
        source, theirs = InProcess(folder_dataset(root)).source, ImageFolder(root)
        assert source.classes == theirs.classes
        assert [(source.name(i), source.labels[i]) for i in range(source.size)] == theirs.samples


@given(st.lists(st.text("ab/é\udc80", max_size=6)))
def test_names_come_back_as_given(names):
    assert list(Names(names)) == names


def test_names_in_more_folders_than_are_shared():
    names = [f"{number}/x.jpg" for number in range(66_000)]
    assert list(Names(names)) == names


def test_junk_is_not_data(opened, files):
    files(
        "d/cat/1.JPG", "d/cat/._1.JPG", "d/cat/notes.txt", "d/cat/.ipynb_checkpoints/1.jpg", "d/dog/ü 2.Jpeg"
    )
    files("d/.ipynb_checkpoints/x.jpg", "d/__MACOSX/cat/1.jpg", "d/cat/@eaDir/1.jpg", "d/.DS_Store")
    source = opened(data=folder("d"))
    assert (source.classes, listed(source, "d")) == (["cat", "dog"], ["cat/1.JPG", "dog/ü 2.Jpeg"])


def test_links_are_followed_and_cycles_end(opened, files, tmp_path):
    files("d/cat/1.jpg", "elsewhere/dogs/2.jpg", "elsewhere/3.jpg")
    links = {
        "d/dog": "elsewhere/dogs", "d/cat/3.jpg": "elsewhere/3.jpg", "d/cat/here": "d/cat", "d/root": "d",
        "d/cat/far up": ".", "elsewhere/dogs/back": "d", "d/cat/self": "d/cat/self",
    }  # fmt: skip
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    source = opened(data=folder("d"))
    assert (source.classes, listed(source, "d")) == (["cat", "dog"], ["cat/1.jpg", "cat/3.jpg", "dog/2.jpg"])


def test_a_flat_folder_has_no_labels(opened, files):
    files("d/b.jpg", "d/a.jpg", "d/labels/a.txt")
    source = opened(data=folder("d"))
    assert (source.labels, list(source.classes), listed(source, "d")) == (None, [], ["a.jpg", "b.jpg"])


def test_a_stray_image_beside_class_folders_is_left_out(opened, files):
    files("d/cover.png", "d/cat/1.jpg", "d/dog/1.jpg")
    assert listed(opened(data=folder("d")), "d") == ["cat/1.jpg", "dog/1.jpg"]


def test_many_loose_images_need_a_decision(opened, files):
    files("d/1.jpg", "d/2.jpg", "d/thumbs/1.jpg")
    with pytest.raises(ServerError, match=r"2 images that are in no class folder, such as 1\.jpg"):
        opened(data=folder("d"))
    assert listed(opened(data=folder("d", labels=False)), "d") == ["1.jpg", "2.jpg", "thumbs/1.jpg"]
    assert listed(opened(data=folder("d", classes="own")), "d") == ["thumbs/1.jpg"]


@pytest.mark.parametrize(
    ("names", "inner"),
    [
        (["d/train/cat/1.jpg", "d/val/cat/1.jpg"], "d/train`"),
        (["d/Training/cat/1.jpg", "d/Testing/cat/1.jpg"], "d/Training`"),
        (["d/train2017/1.jpg", "d/val2017/1.jpg", "d/annotations/a.json"], "d/train2017`"),
        (["d/pets/cat/1.jpg", "d/pets/dog/1.jpg"], "d/pets`"),
    ],
)
def test_a_folder_one_level_too_high(opened, files, names, inner):
    files(*names)
    with pytest.raises(ServerError, match=f"one level too high.*{inner}"):
        opened(data=folder("d"))


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["bullet_train", "test_tube"]])
def test_classes_that_sound_like_splits(opened, files, classes):
    files(*(f"d/{name}/1.jpg" for name in classes))
    assert opened(data=folder("d")).classes == classes


def test_an_empty_class_folder(opened, files):
    files("d/a/notes.txt", "d/b/1.jpg", "d/c/1.jpg")
    with pytest.raises(ServerError, match="d/a has no images"):
        opened(data=folder("d"))
    assert opened(data=folder("d", classes="own")).labels.tolist() == [1, 2]


def test_the_fingerprint_survives_a_move_but_not_a_new_file(opened, files):
    files("d/a/1.jpg", "d/b/1.jpg")
    shutil.copytree("d", "e")
    assert opened(data=folder("d")).fingerprint == opened(data=folder("e")).fingerprint
    files("e/b/2.jpg")
    assert opened(data=folder("d")).fingerprint != opened(data=folder("e")).fingerprint


def test_a_slow_index_shows_progress(opened, files, monkeypatch, caplog):
    files("d/a/1.jpg", "d/b/1.jpg")
    monkeypatch.setattr(logs, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(logs, "log", logging.getLogger("progress"))
    with caplog.at_level(logging.INFO):
        opened(data=folder("d"))
    assert "2 images so far" in caplog.text


class TestNumbering:
    @pytest.fixture(autouse=True)
    def pets(self, files):
        files(
            "d/train/ant/1.jpg",
            "d/train/bee/1.jpg",
            "d/train/cat/1.jpg",
            "d/val/ant/1.jpg",
            "d/val/cat/1.jpg",
        )

    def test_from_the_training_set_in_the_config(self, opened):
        val = opened(val=folder("d/val"), train=folder("d/train", classes=["cat", "bee", "ant"]))
        assert (val.classes, val.labels.tolist()) == (["cat", "bee", "ant"], [2, 0])

    def test_from_a_training_set_that_is_only_on_disk(self, opened):
        val = opened(anything=folder("d/val"))
        assert (val.classes, val.labels.tolist()) == (["ant", "bee", "cat"], [0, 2])

    @pytest.mark.parametrize(
        ("train", "val"),
        [("x/seg_train", "x/seg_test"), ("x/train/images", "x/valid/images"), ("x/Training", "x/Test")],
    )
    def test_other_spellings(self, opened, train, val):
        shutil.move("d/train", train)
        shutil.move("d/val", val)
        assert opened(data=folder(val)).labels.tolist() == [0, 2]

    def test_by_the_datasets_names_when_the_folders_say_nothing(self, opened):
        shutil.move("d/train", "a")
        shutil.move("d/val", "d/b")
        assert opened(val=folder("d/b"), train=folder("a")).labels.tolist() == [0, 2]

    def test_an_empty_class_folder_in_val(self, opened):
        os.mkdir("d/val/bee")
        assert opened(val=folder("d/val")).labels.tolist() == [0, 2]

    def test_names_in_other_case_or_accents(self, opened, files):
        files("d/train/été/1.jpg", unicodedata.normalize("NFD", "d/val/Été/1.jpg"))
        assert opened(val=folder("d/val")).labels.tolist() == [3, 0, 2]

    def test_a_class_that_training_lacks(self, opened, files):
        files("d/val/ape/1.jpg", "d/val/bee/1.jpg")
        with pytest.raises(ServerError, match=r"the class 'ape', which .*d/train lacks.*classes: own"):
            opened(val=folder("d/val"))
        assert opened(val=folder("d/val", classes="own")).labels.tolist() == [0, 1, 2, 3]

    def test_two_training_sets_that_disagree(self, opened):
        other = folder("d/train", classes=["cat", "bee", "ant"])
        with pytest.raises(ServerError, match="number its classes differently"):
            opened(val=folder("d/val"), train=folder("d/train"), train2=other)
        assert opened(val=folder("d/val", classes="train2"), train2=other).labels.tolist() == [2, 0]

    def test_a_neighbour_whose_name_says_nothing(self, opened):
        shutil.move("d/val", "d/extra")
        with pytest.raises(ServerError, match="classes: NAME"):
            opened(data=folder("d/extra"))

    def test_disjoint_classes_are_its_own(self, opened, files):
        files("d/test/x/1.jpg", "d/test/y/1.jpg")
        assert opened(test=folder("d/test")).classes == ["x", "y"]

    def test_one_folder_of_all_images_is_not_a_class(self, opened, files):
        files("d/test/images/1.jpg")
        with pytest.raises(ServerError, match="every label would be 0"):
            opened(test=folder("d/test"))

    def test_training_may_take_the_classes_of_val(self, opened, files):
        files("d/val/bee/1.jpg", "d/val/ape/1.jpg")
        assert opened(train=folder("d/train", classes="val"), val=folder("d/val")).labels.tolist() == [
            0,
            2,
            3,
        ]

    @pytest.mark.parametrize(
        ("classes", "message"),
        [
            (["ant", "cta"], "'cat' is not among.*Did you mean 'cta'"),
            (["ant", "ant"], "names 'ant' twice"),
            ("trian", "Did you mean 'train'"),
            ("val", "depends on itself"),
            ({"a": 1}, "should be a list of names"),
        ],
    )
    def test_wrong_classes(self, opened, classes, message):
        with pytest.raises(ServerError, match=message):
            opened(val=folder("d/val", classes=classes), train=folder("d/train"))
