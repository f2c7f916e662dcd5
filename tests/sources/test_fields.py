import csv
import json
import random
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import loader_server
from loader_client import LoaderError, RemoteDataset
from loader_server.errors import ServerError
from loader_server.pipeline.results import Failure
from loader_server.sources.fields.spec import FieldSpec
from loader_server.sources.fields.values import value_of
from tests.kit import InProcess, encoded, one_dataset, picture
from tests.sources.mock_store import MockStore

SOURCES = ["csv", "jsonl", "tar", "tar.gz", "parquet", "folder"]
ENDINGS = {"image": "png", "other": "other.png", "mask": "mask.png", "blob": "bin", "meta": "meta.json"}
KINDS = {
    "text": "text", "image": "image", "other": "image", "mask": "mask", "kind": "class", "tags": "multi_hot",
    "count": "int", "age": "float", "meta": "json", "blob": "bytes",
}  # fmt: skip
WORDS = ["a", "café", '"so"', "1,5", "#tag", "猫", "x;y", "two\nlines", "it's", "a/b", "|"]


def random_rows(seed, count=5):
    draw, rows = random.Random(seed), []
    for n in range(count):
        pixels = np.asarray(picture(12, 16, n))
        rows.append({
            "text": " ".join(draw.choices(WORDS, k=draw.randint(1, 5))),
            "image": encoded(Image.fromarray(pixels), "PNG"),
            "other": encoded(Image.fromarray(255 - pixels), "PNG"),
            "mask": encoded(Image.fromarray(pixels[..., 0] // 2), "PNG"),
            "kind": ["cat", "dog"][n % 2],
            "tags": draw.sample(["x", "y", "z"], 3 if n == 0 else draw.randint(0, 2)),
            "count": draw.randint(-(2**40), 2**40),
            "age": draw.randint(0, 999) / 8,
            "meta": {"n": n, "list": draw.choices(WORDS, k=n)},
            "blob": draw.randbytes(n + 1),
        })  # fmt: skip
    return rows


@pytest.fixture
def written(tmp_path, tar_bytes, monkeypatch):
    """Writes rows in the form of one source, and gives its section."""
    monkeypatch.chdir(tmp_path)

    def as_text(name, value):
        return json.dumps(value) if name == "meta" else " ".join(value) if name == "tags" else str(value)

    def write(form, rows, split="data", **changes):
        (root := tmp_path / split).mkdir(exist_ok=True)
        fields = {name: {"as": KINDS[name], **changes.get(name, {})} for name in rows[0]}
        fields.get("tags", {}).setdefault("separator", " ")
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "a.parquet")
            return {"type": "parquet", "files": split, "fields": fields}
        members = [
            (
                f"{n}.{ENDINGS.get(name, name)}",
                value if type(value) is bytes else as_text(name, value).encode(),
            )
            for n, row in enumerate(rows)
            for name, value in row.items()
        ]
        by_ending = {name: {"from": ENDINGS.get(name, name), **field} for name, field in fields.items()}
        if form.startswith("tar"):
            (root / f"a.{form}").write_bytes(tar_bytes(members, "w:" + form[4:]))
            return {"type": "tar", "shards": split, "fields": by_ending}
        for name, data in members:
            (root / name).write_bytes(data)
        if form == "folder":
            return {"type": "image_folder", "root": split, "fields": by_ending}
        rows = [
            {k: f"{n}.{ENDINGS[k]}" if type(v) is bytes else v for k, v in r.items()}
            for n, r in enumerate(rows)
        ]
        with open(root / "list.txt", "w", newline="", encoding="utf-8") as file:
            if form == "jsonl":
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                csv.writer(file).writerows([rows[0], *([as_text(*cell) for cell in r.items()] for r in rows)])
        return {"type": "manifest", "path": f"{split}/list.txt", "fields": fields}

    return write


@pytest.fixture
def table(tmp_path, png, monkeypatch):
    """Serves a manifest whose rows each start with an image, and whose other columns are given."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(png(1))

    def section(header, *rows, name="list.csv", delimiter=",", **fields):
        lines = [f"image{delimiter}{header}", *(f"a.png{delimiter}{row}" for row in rows)]
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
        return {"source": {"type": "manifest", "path": name, "fields": {"image": "image", **fields}}}

    return section


def only(rows, *names):
    return [{name: row[name] for name in ("image", *names)} for row in rows]


def values(dataset, name, **key):
    dataset = dataset if isinstance(dataset, InProcess) else InProcess(dataset)
    return [each.tolist() if hasattr(each := s[name], "tolist") else each for s in dataset.samples(**key)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", SOURCES)
def test_every_source_gives_every_kind_and_caches_it(written, form, seed):
    rows = random_rows(seed)
    if form == "parquet":
        rows[0]["meta"]["list"] = ["a"]
    flip = [{"RandomCrop": {"size": 8}}, "RandomHorizontalFlip"]
    data = InProcess({"source": written(form, rows), "transforms": flip}, memory=64 << 20)
    for epoch in range(2):
        for n, (sample, row) in enumerate(
            zip(data.samples(epoch=epoch, pass_count=epoch), rows, strict=True)
        ):
            assert list(sample) == list(row)
            assert all(sample[name] == row[name] for name in ("text", "count", "age", "meta", "blob"))
            assert sample["kind"] == n % 2 and sample["tags"].tolist() == [
                tag in row["tags"] for tag in "xyz"
            ]
            assert sample["image"].shape == (3, 8, 8) and torch.equal(sample["other"], 255 - sample["image"])
            assert torch.equal(sample["mask"], sample["image"][0].long() // 2)
    assert (data.registry.counts.misses, data.registry.counts.hits) == (10, 5)
    assert data.source.classes == ["cat", "dog"] and data.source.lists()["targets"](1) == 1


@pytest.mark.parametrize("form", ["csv", "tar", "parquet", "folder"])
def test_each_label_field_has_the_numbers_of_the_training_split(written, form):
    rows = only(random_rows(0), "kind", "tags")
    val = [{**rows[1], "tags": ["z"]}]
    data = InProcess(
        {"source": written("jsonl", rows, "train")}, more={"val": {"source": written(form, val, "val")}}
    )
    data.dataset = data.registry.dataset("val")
    assert (values(data, "kind", indices=[0]), values(data, "tags", indices=[0])) == ([1], [[0, 0, 1]])


def test_numbered_labels_give_rows_as_long_as_the_training_splits(table):
    tags = {"as": "multi_hot", "separator": " "}
    data = InProcess(
        table("t", "0 11", "2", name="train.csv", t=tags),
        more={"val": table("t", "2", name="val.csv", t=tags)},
    )
    assert data.source.classes == [str(n) for n in range(12)]
    assert data.registry.source("val").lists()["targets"](0) == np.eye(12)[2].tolist()


@pytest.mark.parametrize(
    "cell", ["b c|a", "a | b\xa0c|", "\"['a', 'b c']\"", "['a' 'b c']", '"[""b c"",""a""]"', '"a\r\nb c"']
)
def test_the_ways_to_write_several_labels(table, cell):
    data = InProcess(table("tags", cell, "d", "", tags={"as": "multi_hot", "separator": "|"}))
    assert data.source.classes == ["a", "b c", "d"] and values(data, "tags") == [
        [1, 1, 0],
        [0, 0, 1],
        [0, 0, 0],
    ]


def test_a_caption_from_a_mac_or_a_web_page_equals_a_typed_one():
    field = FieldSpec.model_validate({"from": "caption", "as": "text"})
    assert value_of(field, "a\xa0cafe\u0301\xa0") == "a caf\xe9"


def test_one_hot_columns(table):
    columns = {"from": ["rust", "scab"]}
    section = table(
        "rust,scab", "0,1", "1.0,0", one={**columns, "as": "class"}, many={**columns, "as": "multi_hot"}
    )
    assert InProcess(section).source.classes == ["rust", "scab"]
    assert (values(section, "one"), values(section, "many")) == ([1, 0], [[0, 1], [1, 0]])


def test_a_decimal_comma_is_one_only_in_a_number(table):
    section = table("a;b", "1,5;1,5", delimiter=";", a="text", b="float")
    assert (values(section, "a"), values(section, "b")) == (["1,5"], [1.5])


def test_bare_ids_and_a_caption_that_looks_like_a_comment(table, tmp_path):
    section = table("", image={"from": "id", "as": "image", "template": "{}.png"}, text="text")
    (tmp_path / "list.csv").write_text("text,id\n# a comment\n#sunset,a\n")
    assert values(section, "text") == ["#sunset"]


ONE_HOT = {"from": ["x", "y"], "as": "class"}


@pytest.mark.parametrize(
    ("rows", "field", "said"),
    [
        (["a", ""], "text", "line 3: the field 'x' has no value.*default"),
        (["1", "N/A"], "float", "line 3: the field 'x' is 'N/A', not a plain number"),
        (["1.5"], "int", "not a whole number"),
        (["1e40"], "float", "too large"),
        (["1.5"], "class", "line 2: 1.5 is not a class"),
        (["[1]", "[1 2]"], "int", "line 3.*another length"),
        (["{a"], "json", "not JSON"),
        (["a", "a b"], "multi_hot", "line 3.*separator"),
        (["a b", "a;b"], {"as": "multi_hot", "separator": " "}, "line 3: 'a;b' looks like several labels"),
        (["a;b", "a;c"], {"as": "multi_hot", "separator": " "}, "looks like several labels"),
        (["a", "a b"], {"as": "multi_hot", "separator": "|"}, "looks like several labels"),
        (["[0 1 0]"], "multi_hot", "as: float"),
        (["", ""], "multi_hot", "no sample has a label"),
        (["1,1"], ONE_HOT, "marks 2 of its columns"),
        (["1"], ONE_HOT, "has no value in 'y'"),
        (["a"], {"from": "yy", "as": "text"}, "no column 'yy'"),
        (["a"], {"as": "text", "separator": ","}, "fields.x: `separator` does not apply"),
        (["a"], "txt", "fields.x.as"),
        ([f"a photo of thing {n}" for n in range(9)], "class", "different phrase"),
    ],
)
def test_what_is_refused(table, rows, field, said):
    with pytest.raises(ServerError, match=said):
        InProcess(table("x,y", *rows, x=field))


@pytest.mark.parametrize("form", ["jsonl", "tar", "parquet", "folder"])
def test_a_missing_caption_is_named_unless_there_is_a_default(written, form):
    rows = only(random_rows(0, 2), "text")
    del rows[1]["text"]
    assert values({"source": written(form, rows, text={"default": ""})}, "text") == [rows[0]["text"], ""]
    if form == "folder":
        failure = InProcess({"source": written(form, rows)}).samples()[1]
        assert failure.replaceable and "1.text, which cannot be read" in failure.message
    else:
        with pytest.raises(ServerError, match=r"line 2|text for 1|#1: the field 'text'"):
            InProcess({"source": written(form, rows)})


def test_a_default_that_stands_in_for_every_value_is_reported(written, caplog):
    for form in "tar", "folder":
        source = written(form, only(random_rows(0, 2), "text"), form, text={"from": "txt", "default": "x"})
        assert values({"source": source}, "text") == ["x", "x"]
    assert caplog.text.count("found no value for the field 'text'") == 2


def test_files_beside_images_in_a_zip(written):
    rows = only(random_rows(0, 2), "text", "kind", "mask")
    source = written("folder", rows) | {"root": shutil.make_archive("all", "zip", "data")}
    assert values({"source": source}, "text") == [row["text"] for row in rows]


def test_files_beside_images_as_people_save_and_edit_them(written, tmp_path):
    data = InProcess({"source": written("folder", only(random_rows(0, 2), "text", "kind"))}, memory=64 << 20)
    data.samples()
    (tmp_path / "data/0.text").write_bytes("\ufeffcafé \r\nau lait\r\n".encode())
    assert values(data, "text", pass_count=1)[0] == "café\nau lait"
    (tmp_path / "data/0.text").write_bytes("café".encode("utf-16"))
    (tmp_path / "data/1.kind").write_text("fox")
    unreadable, changed = data.samples(pass_count=2)
    assert "not text in UTF-8" in unreadable.message and "Restart" in changed.message


def test_class_folders_and_files_in_other_folders(tmp_path, png, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = ["d/a/1.png", "d/a/1_depth.png", "d/b/2.v1.PNG", "d/b/2.v1_depth.png"]
    notes = {"notes/a/1.txt": b"one", "notes/b/2.v1.txt": b"two"}
    for name, data in ({name: png(n) for n, name in enumerate(images, 1)} | notes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    fields = {
        "image": "image",
        "depth": {"from": "_depth.png", "as": "image"},
        "note": {"as": "text", "template": "../notes/{}.txt"},
        "label": {"from": "folder", "as": "class"},
    }
    data = InProcess({"source": {"type": "image_folder", "root": "d", "fields": fields}})
    assert [(int(s["depth"].max()), s["note"], s["label"]) for s in data.samples()] == [
        (2, "one", 0),
        (4, "two", 1),
    ]
    assert data.source.classes == ["a", "b"]


def test_images_of_two_sizes_are_a_bad_sample(written, png):
    [sample] = InProcess(
        {"source": written("tar", [{"image": png(1), "other": random_rows(0, 1)[0]["other"]}])}
    ).samples()
    assert isinstance(sample, Failure) and "is 4 x 4, but its field 'other'" in sample.message


@pytest.mark.parametrize("form", ["csv", "tar", "folder"])
def test_fields_in_a_store_with_and_without_downloads_on_disk(written, form, tmp_path, dummy_aws):
    pytest.importorskip("fsspec")
    source = written(form, only(random_rows(0, 3), "other", "text", "kind"))
    expected = {name: values({"source": source}, name) for name in source["fields"]}
    with MockStore() as store:
        store.files = {f"data/{path.name}": path.read_bytes() for path in (tmp_path / "data").iterdir()}
        key = {"csv": "path", "tar": "shards", "folder": "root"}[form]
        source[key] = f"{store.root('http')}/{source[key]}" + "/a.tar" * (form == "tar")
        cache = {"dir": "cache", "memory": 0}
        with loader_server.start(one_dataset({"source": source}, workers=1, cache=cache)) as server:
            for seed in range(2):
                with RemoteDataset(server.address, "train", batch_size=3, seed=seed) as data:
                    [batch] = data
                assert {k: v if k == "text" else v.tolist() for k, v in batch.items()} == expected
        store.shutdown()


def test_captions_are_no_class_labels_unless_they_are_known_classes(opened, tar_bytes, tmp_path):
    def shard(name, copies):
        members = [
            (f"{n}.{end}", b"a bird of kind %d" % (n % 9))
            for n in range(9 * copies)
            for end in ("jpg", "txt")
        ]
        (tmp_path / name).write_bytes(tar_bytes(members))
        return {"type": "tar", "shards": name, "label": "txt"}

    with pytest.raises(ServerError, match=r"val\.tar#0\.jpg: nearly every label.*`fields:`"):
        opened(data=shard("val.tar", 1))
    assert len(opened(data=shard("val.tar", 1) | {"classes": "own"}).classes) == 9
    assert len(opened(val=shard("val.tar", 1), train=shard("train.tar", 3)).classes) == 9


@pytest.mark.parametrize("seed", range(10))
def test_dots_in_the_names_of_members(opened, tar_bytes, tmp_path, seed):
    draw = random.Random(seed)
    keys = sorted({".".join(draw.choices(["a", "b", "01", "v2"], k=draw.randint(1, 3))) for _ in range(8)})
    members = [(f"{key}.{end}", b"%d" % n) for n, key in enumerate(keys) for end in ("jpg", "cls")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(draw.sample(members, len(members))))
    for options in {}, {"fields": {"image": "image", "label": "class"}}:
        source = opened(data={"type": "tar", "shards": "a.tar", **options})
        named = {source.name(n).partition("#")[2]: label for n, label in enumerate(source.labels.tolist())}
        assert named == {f"{key}.jpg": n for n, key in enumerate(keys)}


def test_labels_that_are_all_empty_or_out_of_reach_are_errors(opened, tar_bytes, tmp_path):
    (tmp_path / "a.csv").write_text("path,label\na.csv,\n")
    (tmp_path / "a.jsonl").write_text('{"path": "a.csv", "label": null}')
    (tmp_path / "a.tar").write_bytes(tar_bytes([("1.jpg", b""), ("1.cls", b"")]))
    (tmp_path / "b.tar").write_bytes(tar_bytes([("1.jpg", b""), ("1.jpg.cls", b"3")]))
    pyarrow.parquet.write_table(pyarrow.table({"image": [b"x"], "label": [None]}), tmp_path / "a.parquet")
    sources = [
        *({"type": "manifest", "path": name} for name in ("a.csv", "a.jsonl")),
        *({"type": "tar", "shards": name} for name in ("a.tar", "b.tar")),
        {"type": "parquet", "files": "a.parquet"},
    ]
    for source in sources:
        with pytest.raises(ServerError, match="labels: false"):
            opened(data=source)
        assert opened(data=source | {"labels": False}).labels is None


def test_a_factory_runs_in_the_workers_and_its_edits_are_noticed(written, module, tmp_path):
    code = """
        import collections
        def build(length):
            def tokenize(text):
                ids = [len(text)] * length
                return collections.UserDict(ids=ids, batched=torch.tensor([ids]), draw=random.random())
            return tokenize
        def double(number):
            return 2 * number
    """
    factory, rows = module(code)["factory"], only(random_rows(0), "text", "count", "meta")
    changes = {
        "text": {"factory": factory, "kwargs": {"length": 3}},
        "count": {"factory": factory.replace("build", "double")},
    }
    section = {"source": written("tar", rows, **changes)}
    with loader_server.start(one_dataset(section)) as server:
        with RemoteDataset(server.address, "train", batch_size=5) as data:
            [batch] = data
        assert (
            batch["text"]["ids"].tolist()
            == batch["text"]["batched"].tolist()
            == [[len(r["text"])] * 3 for r in rows]
        )
        assert batch["text"]["draw"].tolist() == [each["draw"] for each in values(section, "text")]
        assert len(set(batch["text"]["draw"].tolist())) == 5
        assert batch["count"].tolist() == [2 * row["count"] for row in rows]
        assert batch["meta"] == [row["meta"] for row in rows]
        path = tmp_path / f"{factory.partition(':')[0]}.py"
        path.write_text(path.read_text().replace("2 *", "3 *"))
        with pytest.raises(LoaderError, match=path.name):
            list(RemoteDataset(server.address, "train", batch_size=5))
