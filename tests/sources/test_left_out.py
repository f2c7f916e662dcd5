import shutil

import pytest

from loader_server.errors import ServerError
from tests.kit import InProcess, encoded, picture

IMAGE = encoded(picture(8, 8))


def make(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"1" if name.endswith((".txt", ".cls")) else IMAGE)
    return root


def opened(kind="image_folder", **keys):
    return InProcess({"source": {"type": kind, **keys}})


def test_a_folder_counts_all_but_junk(tmp_path):
    junk = "a/.DS_Store a/._1.jpg a/Thumbs.db .git/x __MACOSX/1.jpg"
    make(tmp_path, f"a/1.jpg a/2.AVIF b/1.jp2 b/1.txt b/2.txt b/3 b/4.pcd b/.5.jpg .c/1.jpg cover.png {junk}")
    source = opened(root=tmp_path).source
    assert source.size == 3
    assert +source.left_out == {
        ".txt files": 2,
        "files with no extension": 1,
        ".pcd files (if they are images, list them in `extensions`)": 1,
        "images whose names start with a dot": 1,
        "folders whose names start with a dot": 1,
        "images in no class folder, such as cover.png": 1,
    }


def test_extensions_choose_the_files(tmp_path):
    make(tmp_path, "a/1.jpg a/2.avif b/1.JPG b/2")
    before = opened(root=make(tmp_path / ".old", "a/1.jpg b/1.JPG")).source
    source = opened(root=tmp_path, extensions="JPG").source
    assert source.fingerprint == before.fingerprint
    assert source.left_out[".avif files, which `extensions` does not list"] == 1
    assert opened(root=tmp_path, extensions=["*.avif", ""]).source.size == 2


def test_losing_most_pictures_or_a_class_is_refused(tmp_path):
    make(tmp_path, "a/1.jpg a/1.jxl b/1.jxl")
    with pytest.raises(ServerError, match=r"2 of the 3 pictures .* \.jxl files .*`extensions`"):
        opened(root=tmp_path)
    with pytest.raises(ServerError, match=r"/b has no images, only \.jxl files"):
        opened(root=tmp_path, extensions=[".jpg"])
    assert opened(root=tmp_path, extensions=[".jpg"], classes="own").source.size == 1


@pytest.mark.parametrize("packed", [False, True])
def test_files_that_a_field_reads_are_not_counted(tmp_path, packed):
    root = make(tmp_path / "d", "1.jpg 1.txt 2.jpg 2.txt 2.xml")
    root = shutil.make_archive(root, "zip", tmp_path, "d") if packed else root
    served = opened(root=root, fields={"image": "image", "text": {"from": "txt", "as": "text"}})
    assert [sample["text"] for sample in served.samples()] == ["1", "1"]
    assert +served.source.left_out == {".xml files": 1}


def test_a_shard_counts_its_unused_members(tmp_path):
    shard = shutil.make_archive(
        tmp_path / "a", "tar", make(tmp_path / "d", "1.jpg 1.cls 1.txt 2.json README")
    )
    assert opened("tar", shards=shard).source.left_out == {
        ".txt members, which `fields` could serve": 1,
        "samples with no image": 1,
        "members with no extension": 1,
    }
    shard = shutil.make_archive(tmp_path / "b", "tar", make(tmp_path / "d", "3.jxl 4.jxl"))
    with pytest.raises(ServerError, match=r"mostly \.jxl"):
        opened("tar", shards=shard)
    assert opened("tar", shards=shard, image="jpg").source.size == 1


def test_a_manifest_counts_its_commented_rows(tmp_path):
    (make(tmp_path, "1.jpg") / "a.csv").write_text("path,label\n1,cat\n#2,dog\n")
    assert opened("manifest", path=tmp_path / "a.csv", suffix=".jpg").source.left_out.total() == 1
