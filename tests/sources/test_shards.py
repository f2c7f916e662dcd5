import io
import json
import os
import random
import shutil
import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_server.errors import ServerError
from loader_server.sources.shards.members import opened_tar
from loader_server.sources.shards.tar import TarSpec
from tests.kit import REAL_DATA, InProcess, needs_real_data


def tar(shards, **options):
    return {"type": "tar", "shards": shards, **options}


def parquet(files, **options):
    return {"type": "parquet", "files": files, **options}


def contents(source):
    return [source.read_bytes(index) for index in range(source.size)]


@pytest.fixture
def shard(tmp_path, tar_bytes):
    def write(name, *numbers, members=(), mode="w"):
        pairs = [
            (f"{n}.{kind}", f"{prefix}{n}".encode())
            for n in numbers
            for kind, prefix in [("jpg", "i"), ("cls", "")]
        ]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(tar_bytes([*pairs, *members], mode))

    return write


@pytest.mark.parametrize(
    "shards", ["s [1]/*.tar", "s [1]", "s [1]/x-{08..10}.tar", ["s [1]/x-0{8,9}.tar", "s [1]/x-1?.tar"]]
)
def test_ways_to_name_shards(opened, shard, files, shards):
    for number in (10, 9, 8):
        shard(f"s [1]/x-{number:02}.tar", 2 * number, 2 * number + 1)
    files("s [1]/._x-08.tar")
    source = opened(data=tar(shards))
    assert contents(source) == [b"i%d" % number for number in range(16, 22)]
    assert source.labels.tolist() == list(range(16, 22))
    assert source.name(2).endswith("x-09.tar#18.jpg")


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("*.tgz", r"no \.tar file matches"),
        ("{a,b}.tar", r"cannot read .*b\.tar"),
        ("{0..3.tar", "has braces that"),
        ("{0..99999999999}.tar", "more than the 1,000,000"),
        ("notes.txt", "is not a tar file"),
    ],
)
def test_wrong_shards(opened, shard, files, shards, message):
    shard("a.tar", 1)
    files("notes.txt")
    with pytest.raises(ServerError, match=message):
        opened(data=tar(shards))


def test_keys_end_at_the_first_dot_of_the_name(opened, shard):
    names = ["v1.0/a.left.JPG", "v1.0/b.left.jpg", "v1.0/a.right.jpg", "v1.0/._a.left.jpg", "README.md"]
    labels = [("./v1.0/b.json", b'{"meta": {"Kind": "cat"}}'), ("v1.0/a.json", b'{"meta": {"Kind": "dog"}}')]
    shard("a.tar", members=[*((name, name.encode()) for name in names), *labels])
    with pytest.raises(ServerError, match=r"two images with the key v1\.0/a.*image: right\.jpg"):
        opened(data=tar("a.tar"))
    with pytest.raises(ServerError, match=r"no right\.jpg for v1\.0/b"):
        opened(data=tar("a.tar", image="right.jpg"))
    source = opened(data=tar("a.tar", image="left.jpg", label="json.meta.Kind"))
    assert contents(source) == [b"v1.0/a.left.JPG", b"v1.0/b.left.jpg"]
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [1, 0])
    assert opened(data=tar("a.tar", image="left.jpg")).labels is None


def test_a_missing_label(opened, shard):
    shard("a.tar", 1, members=[("2.jpg", b"")])
    with pytest.raises(ServerError, match=r"a\.tar#2\.jpg: the label is missing"):
        opened(data=tar("a.tar"))


def test_an_archive_that_tar_itself_wrote(opened, files):
    long = f"d/{'é' * 80}.jpg"
    files("d/1.jpg", long)
    os.link("d/1.jpg", "d/2.jpg")
    subprocess.run(["tar", "cf", "a.tar", "d"], check=True)
    assert sorted(contents(opened(data=tar("a.tar")))) == [b"d/1.jpg", b"d/1.jpg", long.encode()]


@pytest.mark.parametrize("cache", [None, "cache"])
def test_compressed_shards(opened, shard, cache):
    for number, (name, mode) in enumerate([("a.tgz", "w:gz"), ("b.tar", "w"), ("c.tar", "w:xz")]):
        shard(name, number, mode=mode)
    assert contents(opened(cache, data=tar("."))) == [b"i0", b"i1", b"i2"]


@settings(max_examples=60)
@given(st.sampled_from(["w", "w:gz"]), st.floats(0, 0.99))
def test_a_cut_shard_never_loses_samples_in_silence(opened, shard, mode, share):
    shard("a.tar", 1, 2, 3, mode=mode)
    os.truncate("a.tar", int(share * min(os.path.getsize("a.tar"), 12 * 512 + 500)))
    with pytest.raises(ServerError, match=r"a\.tar is (cut short|not a tar file)"):
        opened(data=tar("a.tar"))


def test_a_damaged_header_is_not_the_end(opened, shard):
    shard("a.tar", 1, 2)
    with open("a.tar", "r+b") as file:
        file.seek(4 * 512)
        file.write(b"damage")
    with pytest.raises(ServerError, match="no valid header at byte 2,048"):
        opened(data=tar("a.tar"))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_where_tarfile_finds_them(format):
    draw, file = random.Random(format), io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding="utf-8") as written:
        for _ in range(100):
            parts = ("".join(draw.choices("abé \udce9", k=draw.choice([1, 20, 45]))) for _ in range(2))
            member = tarfile.TarInfo(draw.choice(["/".join(parts), "x" * 100]))
            member.size, member.mtime = draw.choice([0, 1, 512, 513]), draw.choice([1, 1.5])
            written.addfile(member, io.BytesIO(bytes(member.size)))
    with opened_tar(io.BytesIO(file.getvalue())) as ours:
        found = [(each.name, each.offset_data, each.size) for each in ours]
    with tarfile.open(fileobj=io.BytesIO(file.getvalue()), encoding="utf-8") as theirs:
        assert found == [(each.name, each.offset_data, each.size) for each in theirs]


def test_a_shard_that_changes_under_the_server_is_not_read(opened, shard):
    shard("a.tar", 1, 2)
    source = opened(data=tar("a.tar"))
    shard("a.tar", 3, 4)
    os.utime("a.tar", (1, 1))
    with pytest.raises(ServerError, match="changed since it was indexed"):
        source.read_bytes(0)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_the_saved_index_is_used_and_rebuilds_itself(opened, shard, monkeypatch, mode):
    scans, scan = [], TarSpec.scan
    monkeypatch.setattr(TarSpec, "scan", lambda *arguments: scans.append(1) or scan(*arguments))

    def state():
        return contents(opened("cache", data=tar("a.tar"))), len(scans)

    shard("a.tar", 1, 2, mode=mode)
    assert state() == state() == ([b"i1", b"i2"], 1)
    (saved,) = Path("cache").rglob("*.index")
    saved.write_bytes(saved.read_bytes().replace(b"1.jpg", b"7.jpg"))
    assert state() == ([b"i1", b"i2"], 2)
    shard("a.tar", 3, mode=mode)
    assert state() == state() == ([b"i3"], 3)
    assert len(list(Path("cache").rglob("*.images"))) == 1


def test_a_damaged_copy_is_never_served(opened, shard):
    shard("a.tgz", 1, mode="w:gz")
    source = opened("cache", data=tar("a.tgz"))
    (copy,) = Path("cache").rglob("*.images")
    copy.write_bytes(copy.read_bytes().replace(b"i1", b"i7"))
    with pytest.raises(ServerError, match="damaged or gone"):
        source.read_bytes(0)
    assert contents(opened("cache", data=tar("a.tgz"))) == [b"i1"]


def test_the_fingerprint_survives_a_copy(opened, shard):
    shard("s/a.tar", 1, 2)
    shutil.copytree("s", "t")
    here, there = opened(data=tar("s")), opened("cache", data=tar("t"))
    assert (here.fingerprint, here.content()) == (there.fingerprint, there.content())


@needs_real_data
def test_real_shards():
    plain, packed = (
        InProcess({"source": tar(REAL_DATA / "webdataset" / n)}) for n in ("image1.tar", "sample.tgz")
    )
    assert [image.shape[0] for image in plain.samples()] == [3] * 4
    assert {label for _, label in packed.samples()} == set(range(10))


def write_parquet(path, images, names=None, options=None, **columns):
    table = pa.table({"image": [{"bytes": image, "path": "x.png"} for image in images], **columns})
    if names:
        features = {"image": {"_type": "Image"}, next(iter(columns)): {"_type": "ClassLabel", "names": names}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, **options or {})


@pytest.mark.parametrize(
    "options", [{"row_group_size": 7}, {"compression": "zstd", "data_page_version": "2.0"}]
)
def test_parquet_samples(tmp_path, png, options):
    for part in (0, 1):
        rows = range(100 * part, 100 * part + 100)
        write_parquet(
            tmp_path / f"{part}.parquet", map(png, rows), ["z", "a"], options, kind=[r % 2 for r in rows]
        )
    pipeline = InProcess({"source": parquet(tmp_path / "*.parquet")})
    for path in tmp_path.glob("*.parquet"):  # Nothing is read from a row group any more.
        path.unlink()
    order = [150, 3, 199, 0, 64]
    assert [(int(image[0, 0, 0]), label) for image, label in pipeline.samples(order)] == [
        (n, n % 2) for n in order
    ]
    assert pipeline.source.classes == ["z", "a"]


def test_parquet_labels(opened):
    write_parquet(
        "a.parquet", [b"1", b"2", b"3"], ["z", "a"], label=[0, 1, -1], word=["y", "x", "y"], n=[0.5, 1, 2]
    )
    assert opened(data=parquet("a.parquet", classes=["a", "b", "z"])).labels.tolist() == [2, 0, -1]
    assert opened(data=parquet("a.parquet", label_column="word")).labels.tolist() == [1, 0, 1]
    assert opened(data=parquet("a.parquet", label_column=["n", "label"])).labels[0].tolist() == [0.5, 0]
    assert opened(data=parquet("a.parquet", labels=False)).labels is None


def test_parquet_faults(opened, files):
    files("junk.parquet")
    write_parquet("caption.parquet", [b"1"], text=["a cat"])
    write_parquet("paths.parquet", [b"1", None])
    pq.write_table(pa.table({"url": ["x"]}), "none.parquet")
    for name, message in [
        ("junk", "not a whole parquet file"),
        ("caption", "labels: false"),
        ("paths", "only the path of its image in row 1"),
        ("none", "no column 'image'.*url"),
    ]:
        with pytest.raises(ServerError, match=f"{name}.parquet.*{message}"):
            opened(data=parquet(f"{name}.parquet"))
