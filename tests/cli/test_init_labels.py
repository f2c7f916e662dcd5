"""`init` gives each image the labels that its files hold, or writes nothing."""

import json
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from loader_server.config.reader import read_config
from tests.cli.layouts import opened
from tests.cli.running import call

NOISE = np.random.default_rng(0).integers(0, 256, (64, 24, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data):
    (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(data, np.ndarray):
        Image.fromarray(data).save(path)
    else:
        path.write_text(data if isinstance(data, str) else json.dumps(data))


def photos(*names):
    for name in names:
        write(name, NOISE[sum(name.encode()) % len(NOISE)])


def mask(value, dtype=np.uint8):
    pixels = np.zeros((24, 32), dtype)
    pixels[4:12, 4:20] = value
    return pixels


def meaning(value, classes):
    """A mask's largest value, the names of classes, or text."""
    if isinstance(value, dict) and "boxes" in value:
        return [classes[label] for label in value["labels"]]
    if isinstance(value, str | dict):
        return value
    if (array := np.asarray(value)).ndim:
        return int(array.max()) if array.ndim > 1 else [classes[n] for n in array.nonzero()[0]]
    return classes[int(array)] if classes else array.item()


def served():
    """For each dataset, what the labels of each image mean, by the image's name."""
    found = {}
    for name, data in opened(transforms=[]):
        source, found[name] = data.source, {}
        for index, sample in enumerate(data.samples()):
            parts = list(sample.values()) if isinstance(sample, dict) else sample
            labels = (
                [meaning(part, source.classes) for part in parts[1:]]
                if isinstance(parts, list | tuple)
                else []
            )
            key = Path(source.name(index)).stem.rpartition("#")[2]
            found[name][key] = labels[0] if len(labels) == 1 else labels or None
    return found


def cityscapes():
    for split, city in [("train", "aachen"), ("train", "bonn"), ("val", "lindau")]:
        photos(f"leftImg8bit/{split}/{city}/{city}_000000_000019_leftImg8bit.png")
        start = f"gtFine/{split}/{city}/{city}_000000_000019_gtFine"
        write(f"{start}_labelIds.png", mask(26))
        write(f"{start}_instanceIds.png", mask(26001, np.uint16))
        write(f"{start}_color.png", np.dstack([mask(0), mask(0), mask(142), mask(0) + 255]))
        write(f"{start}_polygons.json", {"objects": []})
    write("license.txt", "terms")
    end = "_000000_000019_leftImg8bit"
    return {"train": {f"aachen{end}": 26, f"bonn{end}": 26}, "val": {f"lindau{end}": 26}}


def camvid():
    photos("train/0.png", "train/1.png", "val/0.png", "test/5.png")
    for name, value in [("trainannot/0", 1), ("trainannot/1", 2), ("valannot/0", 3)]:
        write(f"{name}.png", mask(value))
    return {"train": {"0": 1, "1": 2}, "val": {"0": 3}, "test": {"5": None}}


def masks_by_extension():
    photos("a.jpg", "b.jpg")
    write("a.png", mask(255))
    write("b.png", mask(0))
    return {"train": {"a": 1, "b": 0}}


def yolo(layout="{kind}/{split}", names=("data.yaml", "names: {0: cat, 1: dog}")):
    for split, name, label in [("train", "a", 1), ("train", "b", None), ("train", "c", 0), ("valid", "a", 0)]:
        photos(f"{layout.format(kind='images', split=split)}/{name}.jpg")
        if label is not None:
            write(f"{layout.format(kind='labels', split=split)}/{name}.txt", f"{label} 0.5 0.5 0.5 0.5\n")
    write(*names)
    return {"train": {"a": ["dog"], "b": [], "c": ["cat"]}, "val": {"a": ["cat"]}}


def competition():
    photos(*(f"train_images/{n}.jpg" for n in range(3)), "test_images/7.jpg")
    write("train.csv", "label,id_code\n1,0\n1,1\n0,2\n")
    write("test.csv", "id_code\n7\n")
    write("sample_submission.csv", "id_code,label\n7,0\n")
    write("label_num_to_disease_map.json", {"0": "rot", "1": "well"})
    return {"train": {"0": "well", "1": "well", "2": "rot"}, "test": {"7": None}}


def table(text, *labels):
    photos(*(f"images/{name}.jpg" for name in "abc"))
    write("labels.csv", text)
    return {"train": dict(zip("abc", labels, strict=True))}


def split_column():
    table("file,kind,set\na.jpg,cat,train\nb.jpg,dog,train\nc.jpg,dog,val\n", *"abc")
    return {"train": {"a": "cat", "b": "dog"}, "val": {"c": "dog"}}


def hugging_face():
    for split in ("train", "test"):
        photos(f"{split}/0.png")
        write(f"{split}/metadata.jsonl", {"file_name": "0.png", "text": f"for {split}"})
    return {"train": {"0": "for train"}, "test": {"0": "for test"}}


def img2dataset(packed=False):
    for batch in ("00000", "00001"):
        photos(f"{batch}/{batch}0000.jpg")
        write(f"{batch}/{batch}0000.json", {"status": "success"})
        write(f"{batch}/{batch}0000.txt", f"a photo from {batch}")
        write(f"{batch}_stats.json", {"count": 1})
        write(f"{batch}.parquet", "")
        if packed:
            with tarfile.open(f"d/{batch}.tar", "w") as shard:
                for path in sorted(Path("d", batch).iterdir()):
                    shard.add(path, path.name)
            shutil.rmtree(f"d/{batch}")
    return {"train": {f"{n}0000": [{"status": "success"}, f"a photo from {n}"] for n in ("00000", "00001")}}


def imagenet(name, text, inside=""):
    photos(f"train/n01/{inside}n01_1.JPEG", f"train/n02/{inside}n02_1.JPEG")
    photos(f"val/{inside}val_1.JPEG", f"val/{inside}val_2.JPEG", f"test/{inside}test_1.JPEG")
    write(name, text)
    write("words.txt", "n01\ttench, Tinca tinca\nn02\tgoldfish\n")
    for wnid in ("n01", "n02") if inside else ():
        write(f"train/{wnid}/{wnid}_boxes.txt", f"{wnid}_1.JPEG\t0\t10\t20\t22\n")
    return {
        "train": {"n01_1": "n01", "n02_1": "n02"},
        "val": {"val_1": "n02", "val_2": "n01"},
        "test": {"test_1": None},
    }


def kaggle_imagenet():
    write("LOC_train_solution.csv", "ImageId,PredictionString\nn01_1,n01 1 2 3 4\n")
    write("Annotations/val/val_1.xml", "<annotation/>")
    write("ImageSets/val.txt", "val_1 1\nval_2 2\n")
    return imagenet(
        "LOC_val_solution.csv", "ImageId,PredictionString\nval_2,n01 1 2 3 4 n01 5 6 7 8\nval_1,n02 1 2 3 4\n"
    )


def labelling_tool():
    photos("images/a.jpg", "images/b.jpg")
    names = ["..\\..\\label-studio\\media\\upload\\4\\a.jpg", "/data/upload/1/b.jpg"]
    write("result.json", {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [{"image_id": n, "category_id": n, "bbox": [1, 1, 9, 9], "iscrowd": 1} for n in range(2)],
        "categories": [{"id": 0, "name": "leaf"}, {"id": 1, "name": "stem"}],
    })  # fmt: skip
    return {"train": {"a": ["leaf"], "b": ["stem"]}}


def archive(kind):
    photos("pets/cat/1.jpg", "pets/dog/2.jpg")
    shutil.make_archive("d/pets", kind, "d", "pets")
    shutil.rmtree("d/pets")
    return {"train": {"1": "cat", "2": "dog"}}


def splits_in_classes():
    photos("cat/train/1.jpg", "dog/train/2.jpg", "cat/test/3.jpg", "dog/test/4.jpg")
    return {"train": {"1": "cat", "2": "dog"}, "test": {"3": "cat", "4": "dog"}}


def captions_in_class_folders():
    for name in ("cat/1", "dog/2"):
        photos(f"{name}.jpg")
        write(f"{name}.txt", f"it is {name}")
    return {"train": {"1": ["cat", "it is cat/1"], "2": ["dog", "it is dog/2"]}}


def a_table_beside_class_folders():
    photos("cat/1.jpg", "cat/2.jpg", "dog/3.jpg")
    write("more.csv", "file,title\n1.jpg,Tom\n2.jpg,Kit\n3.jpg,Rex\n")
    return {"train": {"1": ["cat", "Tom"], "2": ["cat", "Kit"], "3": ["dog", "Rex"]}}


def flat_masks_of_nested_images():
    for number, name in enumerate(["x/a", "x/b", "y/c", "y/d"], 1):
        photos(f"images/{name}.png")
        write(f"truth/{name[2:]}.png", mask(number))
    return {"train": {"a": 1, "b": 2, "c": 3, "d": 4}}


def colours():
    for split, red in [("train", 128), ("val", 64)]:
        photos(f"{split}/a.png")
        write(f"{split}_labels/a_L.png", np.dstack([mask(red), mask(0), mask(0)]))
    write("class_dict.csv", "name,r,g,b\nVoid,0,0,0\nWall,128, 0, 0\nSky,0,0,255\nCar,64,0,0\n")
    return {"train": {"a": 1}, "val": {"a": 3}}


LAYOUTS = {
    each.__name__: each
    for each in (
        cityscapes, camvid, masks_by_extension, yolo, competition, split_column, hugging_face, img2dataset,
        kaggle_imagenet, labelling_tool, splits_in_classes, captions_in_class_folders,
        a_table_beside_class_folders, flat_masks_of_nested_images, colours,
    )
} | {
    "yolo in splits": lambda: yolo("{split}/{kind}", ("classes.txt", "cat\ndog\n")),
    "several labels": lambda: table("id,t\na,rust\nb,rust scab\nc,scab\n", ["rust"], ["rust", "scab"], ["scab"]),
    "names of two words": lambda: table("id,kind\na,red oak\nb,oak\nc,red elm\n", "red oak", "oak", "red elm"),
    "a title": lambda: table("Leaves\nid,kind\na,oak\nb,oak\nc,elm\n", "oak", "oak", "elm"),
    "one-hot": lambda: table("id,rust,scab\na,1,0\nb,0,1\nc,1,0\n", "rust", "scab", "rust"),
    "multi-hot": lambda: table("id;rust;scab\na;1;1\nb;0;1\nc;0;0\n", ["rust", "scab"], ["scab"], []),
    "odd text": lambda: table('id,k\na,${HOME}\nb,"no: [\x1b"\nc,null x\n', "${HOME}", "no: [\x1b", "null x"),
    "img2dataset's shards": lambda: img2dataset(packed=True),
    "imagenet by line": lambda: imagenet("validation_synset_labels.txt", "n02\nn01\n"),
    "imagenet by number": lambda: imagenet("val.txt", "val_1.JPEG 1\nval_2.JPEG 0\n"),
    "tiny imagenet": lambda: imagenet(
        "val/val_annotations.txt", "val_1.JPEG\tn02\t0\t3\t4\t6\nval_2.JPEG\tn01\t5\t2\t7\t9\n", "images/"
    ),
    "zip": lambda: archive("zip"),
    "tar": lambda: archive("tar"),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_gets_its_labels(layout):
    expected = LAYOUTS[layout]()
    result = call("init", "d")
    assert result.exit_code == 0, result.stderr
    assert served() == expected and "\x1b" not in result.output


def test_a_split_with_one_image_of_each_class_has_no_captions():
    birds = [f"{colour} {kind}" for colour in ("red", "grey", "blue") for kind in ("owl", "tit", "jay")]
    for split, names in ("train", birds * 2), ("val", birds):
        photos(*(f"images/{split}{n}.jpg" for n in range(len(names))))
        write(f"{split}.csv", "file,label\n" + "".join(f"{split}{n}.jpg,{b}\n" for n, b in enumerate(names)))
    call("init", "d")
    assert [len(data.source.classes) for _, data in opened()] == [9, 9]


def test_conclusions_are_written_and_a_sample_is_shown():
    for number in range(11):
        write(f"{number}/{number}.png", np.linspace(0, 4095, 24 * 32).reshape(24, 32).astype(np.uint16))
    write("README.md", "scans")
    said = call("init", "d").stdout
    train = read_config("data.yaml").settings.datasets["train"]
    assert train.source["classes"] == [str(n) for n in range(11)] and train.range == (0, 4095)
    assert "(float32 [3, 24, 32], 0)" in said and "README.md" in said


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes/a.xml", "<annotation/>"),
        ("truth.npy", ""),
        ("more.csv", "file,label\na.jpg,cat\na.jpg,dog\nb.jpg,dog\n"),
        ("runs.csv", "id,segmentation\na,1 3 10 5\nb,4 5 20 2\n"),
        ("images/a.json", '{"shapes": [{"points": [[1, 2]]}]}'),
        ("boxes.csv", "file,xmin,ymin,xmax,ymax\na.jpg,1,2,3,4\nb.jpg,1,2,3,4\n"),
        ("labels.csv", "file,label\na.jpg,cat\nb.jpg,dog\nlost.jpg,dog\n"),
    ],
)
def test_labels_that_cannot_be_used_are_named_until_they_are_skipped(name, text):
    photos("images/a.jpg", "images/b.jpg")
    write(name, text)
    result = call("init", "d")
    assert result.exit_code == 1 and name in result.stderr and "remove" not in result.stderr.lower()
    assert list(Path().iterdir()) == [Path("d")]
    assert call("init", "d", "--skip", name).exit_code == 0


@pytest.mark.parametrize(
    "names", [("sharp/{}", "dark/{}"), ("day_{}", "night_{}"), ("{}/before", "{}/after")]
)
def test_pairs_of_images_are_not_served_one_by_one(names):
    for number in range(3):
        write(f"{names[0].format(number)}.png", NOISE[number])
        write(f"{names[1].format(number)}.png", NOISE[number] // 2)
    assert "pairs" in call("init", "d").stderr and not Path("data.yaml").exists()


def random_layout(rng):
    def word():
        return "".join(rng.choices("bcfgkmpquwxzBKé", k=rng.randint(2, 6)))

    kind = rng.choice(["classes", "masks", "masks", "yolo", "table", "captions"])
    top, ours, ending = rng.choice(["", f"{word()}/"]), word(), rng.choice([".jpg", ".png", ".JPEG"])
    theirs = rng.choice([ours, word(), f"{ours}_{word()}"])
    splits = rng.choice(
        [{"train": ""}, {"train": "train", "val": "valid"}, {"train": "Training", "test": "test"}]
    )
    shape = rng.choice(["{split}/{kind}", "{kind}/{split}", "{split}_{kind}"])
    naming = rng.choice(["{n}", "{n:04}", word() + "_{n}", word() + ".{n}", "{word}{n}"])
    suffix = rng.choice([f"_{word()}", f"-{word()}", f".{word()}", word(), *[""] * 2 * (ours != theirs)])
    nested = kind in ("masks", "yolo") and rng.random() < 0.3
    classes, expected = sorted({word() + end for end in "123"}), {}
    for name, split in splits.items():
        images, labels = (top + shape.format(split=split, kind=each).strip("/_") for each in (ours, theirs))
        expected[name], rows, bare = {}, [f"{word()}a,{word()}b"], rng.random() < 0.5
        for n in rng.sample(range(1, 14), 4):
            key, label = naming.format(n=n, word=word()), len(expected[name]) % 3
            path = f"part{n % 2}/{key}" if nested else key
            photos(
                f"{images}/{classes[label]}/{key}{ending}"
                if kind == "classes"
                else f"{images}/{path}{ending}"
            )
            if kind == "masks":
                write(f"{labels}/{path}{suffix}.png", mask(n))
            elif kind in ("yolo", "captions"):
                write(
                    f"{labels}/{path}.txt",
                    f"{label} 0.5 0.5 0.2 0.2" if kind == "yolo" else f"a {split} photo {n}",
                )
            rows.append(f"{key}{'' if bare else ending},{classes[label]}")
            meanings = {"masks": n, "yolo": [str(label)], "captions": f"a {split} photo {n}".strip()}
            expected[name][key] = meanings.get(kind, classes[label])
        if kind == "table":
            write(f"{top}{split or word()}.csv", "\n".join(rows))
    return expected


def test_a_random_layout_is_read_rightly_or_refused(tmp_path, monkeypatch):
    refused = {}
    for seed in range(30):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        expected = random_layout(random.Random(seed))
        if (result := call("init", "d")).exit_code:
            assert result.exit_code == 1 and not Path("data.yaml").exists()
            refused[seed] = result.stderr
        else:
            assert served() == expected, seed
    assert len(refused) <= 3, refused
