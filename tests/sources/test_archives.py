import os
import random
import shutil
import struct
import tarfile
import zipfile
import zlib

import pytest
import torch

from loader_server.errors import ServerError
from loader_server.pipeline.results import Failure
from tests.kit import InProcess, encoded, folder_dataset, make_folder, picture

IMAGE = encoded(picture(20, 20))


def opened(root, memory=0, cache=None, **keys):
    dataset = folder_dataset(root, [])
    dataset["source"] |= keys
    return InProcess(dataset, memory, cache=cache)


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def assert_same(ours, theirs):
    assert ours.source.fingerprint == theirs.source.fingerprint
    for (image, label), (expected, expected_label) in zip(ours.samples(), theirs.samples(), strict=True):
        assert torch.equal(image, expected) and label == expected_label


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_gives_what_its_folder_gives_also_from_the_cache(tmp_path, kind, saved):
    photos = make_folder(tmp_path / "photos", 9)
    path = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "photos")
    cache = {"dir": str(tmp_path / "cache")} if saved else None
    for root in path, f"{path}/photos":
        served = opened(root, 32 << 20, cache)
        assert_same(served, opened(photos))
        hits = served.registry.counts.hits
        assert_same(served, opened(photos))
        assert served.registry.counts.hits == hits + 9
    assert served.source.name(0).startswith(f"{path}/photos/class0/")


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_are_listed_as_they_would_be_unpacked(tmp_path, seed):
    rng = random.Random(seed)
    parts = ["a", "a b", "a-b", "a.b", "B", "é", "猫", "10", "9"]
    members = {
        "__MACOSX/top/._a.jpg": b"junk",
        "top/notes.txt": b"",
        "top/x/0.jpg": IMAGE,
        "top/y/0.jpg": IMAGE,
    }
    for number in range(12):
        name = "/".join(["top", *rng.choices(parts, k=rng.randint(2, 4))]) + rng.choice([".jpg", ".PNG"])
        members[name] = encoded(picture(8 + number, 8))
    method = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2][seed % 3]
    path = zipped(tmp_path / "a.zip", dict(rng.sample(list(members.items()), len(members))), method)
    shutil.unpack_archive(path, tmp_path / "out")
    served = opened(path)
    assert_same(served, opened(tmp_path / "out" / "top"))
    assert +served.source.left_out == {".txt files": 1}


@pytest.mark.parametrize(
    ("raw", "unicode_path", "name"),
    [("é".encode(), None, "é"), (b"\x82s", None, "és"), ("猫".encode("gbk"), "猫", "猫")],
)
def test_zip_names_that_are_not_marked_as_utf_8(tmp_path, raw, unicode_path, name):
    info = zipfile.ZipInfo("QQ\\1.jpg")
    if unicode_path:
        text = f"{unicode_path}\\1.jpg".encode()
        info.extra = struct.pack("<HHBI", 0x7075, 5 + len(text), 1, zlib.crc32(raw + b"\\1.jpg")) + text
    path = zipped(tmp_path / "a.zip", {info: IMAGE, "dog\\1.jpg": IMAGE})
    path.write_bytes(path.read_bytes().replace(b"QQ\\", raw + b"\\"))
    served = opened(path)
    assert served.source.classes == ["dog", name] and [label for _, label in served.samples()] == [0, 1]


def test_a_tars_links_odd_names_and_repeats(tmp_path):
    photos = make_folder(tmp_path / "photos", 3)
    first = next((photos / "class0").iterdir())
    os.link(first, photos / "class1" / "hard.jpg")
    (photos / "class1" / "soft.jpg").symlink_to(f"../class0/{first.name}")
    (photos / "class1" / "out.jpg").symlink_to("/nowhere.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(photos, ".")
        tar.inodes.clear()
        for _ in range(2):
            tar.add(next((photos / "class2").iterdir()), "./class2/caf\udce9.jpg")
    served = opened(tmp_path / "a.tar")
    assert len(samples := served.samples()) == 6 and not any(isinstance(each, Failure) for each in samples)
    assert sorted((+served.source.left_out).values()) == [1, 1]


def test_splits_in_one_archive_share_their_class_numbers(tmp_path):
    names = ["d/train/cat/1.jpg", "d/train/dog/1.jpg", "d/val/dog/1.jpg"]
    path = zipped(tmp_path / "d.zip", dict.fromkeys(names, IMAGE))
    with pytest.raises(ServerError, match=f"root: {path}/d/train"):
        opened(path)
    with pytest.raises(ServerError, match=r"has no folder 'train'.* holds: d/"):
        opened(f"{path}/train")
    assert opened(f"{path}/d/val").source.labels.tolist() == [1]


def test_damage_is_named(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a/1.jpg": IMAGE, "b/1.jpg": IMAGE}, zipfile.ZIP_STORED)
    whole = path.read_bytes()
    path.write_bytes(whole[:300] + b"!" + whole[301:])
    served = opened(path)
    bad, good = served.samples()
    assert "a.zip/a/1.jpg is damaged inside its zip" in bad.message and good[1] == 1
    path.write_bytes(whole[:-40])
    assert "has changed since it was indexed" in served.samples([1])[0].message
    with pytest.raises(ServerError, match="is not a whole zip file"):
        opened(path)


def test_a_folder_may_have_an_archives_name(tmp_path):
    assert opened(make_folder(tmp_path / "photos.zip", 6)).source.size == 6
