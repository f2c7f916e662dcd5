import json
import re
import shutil

import numpy as np
from PIL import Image

from tests.cli.running import write_config
from tests.kit import InProcess, command_line, encoded, folder_dataset, make_folder, one_dataset, picture

TROUBLE = """
import os, signal, time

class Trouble:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 4 and not os.path.exists("killed once"):
            open("killed once", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 40:
            time.sleep(1000)
        return 1 / (index - 79)
"""


def check(folder, config):
    return command_line("check", "--config", write_config(folder, config))


def test_good_data_gets_its_classes_and_sizes(tmp_path, photos):
    config = {"datasets": {"train": folder_dataset(photos), "ragged": folder_dataset(photos, [])}}
    done = check(tmp_path, config)
    assert done.returncode == 0, done.stderr
    train, ragged = done.stdout.split("ragged: ")
    assert "train: 100 samples, none bad" in train
    assert re.findall(r"(\d+)  (class\d)", train) == [("34", "class0"), ("33", "class1"), ("33", "class2")]
    assert "smallest 70 x 60" in train and "largest 114 x 116" in train and "all [3, 32, 32]" in train
    assert "45 shapes" in ragged and "To be stacked" in ragged


def test_each_bad_file_is_named_even_one_that_a_server_would_pass(tmp_path):
    photos = make_folder(tmp_path / "photos", 9)
    whole = encoded(picture(200, 200))
    files = {"empty.jpg": b"", "cut.jpg": whole[:2000], "text\x1b[2J.png": b"hello"}
    files["hole.jpg"] = whole[:3000] + whole[-2:]
    for name, data in files.items():
        (photos / "class0" / name).write_bytes(data)
    served = InProcess(folder_dataset(photos))
    hole = next(index for index in range(13) if served.source.name(index).endswith("hole.jpg"))
    assert served.samples([hole])[0][0].shape == (3, 32, 32)

    done = check(tmp_path, one_dataset(folder_dataset(photos, on_error="replace")))
    assert done.returncode == 1 and "train: 13 samples, 4 bad" in done.stdout
    named = re.findall(r"bad: .*/class0/(\S+) is", done.stdout)
    assert named == ["cut.jpg", "empty.jpg", "hole.jpg", r"text\x1b[2J.png"]


def test_samples_that_crash_hang_or_raise_are_named_and_the_rest_are_read(tmp_path):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    source = {"type": "python", "factory": "trouble:Trouble"}
    done = check(tmp_path, one_dataset({"source": source}, sample_timeout=1.5))
    assert done.returncode == 1 and "train: 80 samples, 3 bad" in done.stdout, done.stderr
    for text in ("sample 3 crashed its worker", "sample 40 hung", "sample 79 raised ZeroDivisionError"):
        assert text in done.stdout
    assert (tmp_path / "killed once").exists()


def test_annotations_are_counted_and_odd_data_is_questioned(tmp_path):
    for number in range(11):
        (tmp_path / f"train/{number}").mkdir(parents=True)
        picture(8 + number, 8).save(tmp_path / f"train/{number}/a.png")
    (tmp_path / "train/0/b.jxl").write_bytes(b"\xff\x0a")
    picture(8, 8).save(tmp_path / "train/0/c.gif", save_all=True, append_images=[picture(8, 8).rotate(90)])
    for folder in ("val/3", "masks"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(tmp_path / "train/3/a.png", tmp_path / "val/3/copy.png")
    picture(11, 8).rotate(180).save(tmp_path / "val/3/own.png")
    for name, value in ("copy", 1), ("own", 255), ("orphan", 0):
        mask = np.zeros((11, 8), np.uint8)
        mask[0] = value
        Image.fromarray(mask).save(tmp_path / f"masks/{name}.png")
    images = [{"id": n, "file_name": f"{n}/a.png", "width": 8, "height": 8 + n} for n in range(3)]
    objects = [
        {
            "id": n,
            "image_id": n // 2,
            "category_id": 1,
            "bbox": [1, 1, 4, 4],
            "keypoints": [2, 2, 2, 0, 0, 0, 3, 3, 1],
        }
        for n in range(3)
    ]
    categories = [{"id": 1, "name": "cat", "keypoints": ["nose", "neck", "tail"]}, {"id": 2, "name": "dog"}]
    (tmp_path / "a.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    sources = {
        "train": {"type": "image_folder", "root": "train"},
        "val": {"type": "image_folder", "root": "val"},
        "masks": {"type": "segmentation", "images": "val/3", "masks": "masks", "classes": ["sky", "bird"]},
        "boxes": {"type": "coco", "images": "train", "annotations": "a.json", "keypoints": True},
        "tags": {"type": "manifest", "path": "tags.csv", "fields": {"image": "image", "tags": "multi_hot"}},
    }
    (tmp_path / "tags.csv").write_text("image,tags\nmasks/own.png,['x' 'y' 'y']\nmasks/own.png,y\n")
    done = check(tmp_path, {"datasets": {name: {"source": source} for name, source in sources.items()}})
    assert done.returncode == 0, done.stderr
    assert "train: left out .jxl files (convert them" in done.stderr
    for text in (
        "left out all frames but the first of animations: 1",
        "left out masks that have no image: 1",
        "'10' has the label 2",
        "Every sample has the class '3'",
        "160  value 0 (sky), 90.9%, in 2 images",
        "8  value 255 (ignored), 4.5%, in 1 image\n",
        "3  cat, in 2 images, with 6 keypoints",
        "0  dog, in 0 images",
        "images with no object: 1",
        "1  x\n    2  y\n",
    ):
        assert text in done.stdout
    assert re.search(
        r"1 of the images in val are identical .* train, such as \S+/copy.png and \S+/3/a.png", done.stdout
    )
