import csv
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_server.errors import ServerError
from loader_server.pipeline.results import Failure
from tests.kit import InProcess

CLEAN = "path,label\nimg/a.jpg,dog\nimg/b é.jpg,cat\n"


@pytest.fixture
def manifest(opened, files, tmp_path):
    files("img/a.jpg", "img/b é.jpg")

    def read(text, file="list.csv", **options):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        return opened(data={"type": "manifest", "path": file, **options})

    return read


def labelled(*labels, delimiter=","):
    return "".join(
        f"{a}{delimiter}{b}\n" for a, b in [("path", "label"), *(("img/a.jpg", x) for x in labels)]
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("img", "./img").rstrip(),
        CLEAN.replace("path,label", "File Name,CLASS"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        "My pets, 2024\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# made by hand\n" + CLEAN + "# the end\n",
        ',label,path\n0,"dog","img/a.jpg"\n1,cat,img/b é.jpg\n',
        "path,label\nimg/a.jpg,dog\n\ufeffpath,label\nimg/b é.jpg,cat\n",
        "img/a.jpg,dog\nimg/b é.jpg,cat\n",
        "img/a.jpg dog\nimg/b é.jpg cat\n",
        '\ufeff{"path": "img/a.jpg", "label": "dog"}\r\n\r\n{"Label": "cat", "file_name": "img\\\\b é.jpg"}',
    ],
)
def test_as_people_save_it(manifest, text):
    source = manifest(text)
    assert [source.read_bytes(index).decode() for index in range(source.size)] == ["img/a.jpg", "img/b é.jpg"]
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [1, 0])
    assert source.fingerprint == manifest(CLEAN).fingerprint


@settings(max_examples=40)
@given(
    st.lists(st.text('ab,;"\n ', max_size=5).map(lambda text: f"x{text}x"), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_names_that_csv_writes(manifest, tmp_path, labels, delimiter):
    with open(tmp_path / "written", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("path", "label"), *(("img/a.jpg", x) for x in labels)]
        )
    source = manifest((tmp_path / "written").read_bytes(), classes="own")
    assert [source.classes[label] for label in source.labels] == labels


@pytest.mark.parametrize(
    ("text", "options", "labels", "dtype", "classes"),
    [
        (labelled(7, 10, -1), {}, [7, 10, -1], np.int64, []),
        (labelled("0.5", "1e-3", 2), {}, [0.5, 1e-3, 2], np.float32, []),
        (labelled("0,5", 2, delimiter=";"), {}, [0.5, 2], np.float32, []),
        (labelled("\u00e9", "e\u0301"), {}, [0, 0], np.int64, ["\u00e9"]),
        (labelled("TRUE", "false"), {}, [1, 0], np.int64, []),
        (labelled(1, 0), {"classes": ["x", "y"]}, [1, 0], np.int64, ["x", "y"]),
        (labelled(5, 3), {"classes": [3, 5]}, [1, 0], np.int64, ["3", "5"]),
        (labelled("x", "X", 1), {}, [2, 1, 0], np.int64, ["1", "X", "x"]),
        (labelled("Cat", "cat"), {"classes": ["ant", "cat"]}, [1, 1], np.int64, ["ant", "cat"]),
        ("path,a,b\nimg/a.jpg,1,0\n", {"label_column": ["b", "A"]}, [[0, 1]], np.int64, ["b", "A"]),
        ('{"path": "img/a.jpg", "label": [0.5, 1]}', {}, [[0.5, 1]], np.float32, []),
        ("id,n\na,3\n", {"path_column": "id", "label_column": "n", "root": "img", "suffix": ".jpg"},
         [3], np.int64, []),
    ],
)  # fmt: skip
def test_kinds_of_label(manifest, text, options, labels, dtype, classes):
    source = manifest(text, **options)
    np.testing.assert_array_equal(source.labels, np.array(labels, dtype), strict=True)
    assert source.classes == classes


@pytest.mark.parametrize(
    ("text", "options"),
    [("path\nimg/a.jpg\n", {}), ("img/a.jpg\n", {}), (labelled("x"), {"labels": False})],
)
def test_without_labels(manifest, text, options):
    source = manifest(text, **options)
    assert (source.size, source.labels) == (1, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("path,label\n", "lists no images"),
        (CLEAN.encode("utf-16"), "not text in UTF-8"),
        (CLEAN.encode("cp1252"), "not text in UTF-8"),
        ("pth,label\nimg/a.jpg,x\n", "line 1: there is no column 'path'.*Did you mean 'pth'"),
        ("path,breed\nimg/a.jpg,x\n", r"label_column: NAME` \(breed\)"),
        ("path,label,Label\nimg/a.jpg,x,y\n", "two columns called 'label'"),
        ("path,label\n,x\n", "line 2: it has no path"),
        (labelled("x", ""), "line 3: the label is missing"),
        (labelled("x", "y,z"), "line 3: it has 3 cells"),
        (labelled("x", '"y', "z"), "line 3: a quote is not closed"),
        (labelled(1, 2, "N/A"), "line 4: the labels look like numbers, but 'N/A'"),
        (labelled('"1,234"', '"2,5"'), "line 2: the labels look like numbers"),
        (labelled("Cat", "cat"), "differ only in letter case"),
        (labelled("cat", "cat."), "differ only in"),
        (labelled(1, 2) + "Total,3\n", "line 4: 'Total' is not an image's path"),
        (labelled("1e99"), "too large"),
        ("path,label\nC:\\data\\a.jpg,x\n", "cannot find.*root: FOLDER"),
        ('[{"path": "img/a.jpg"}]', "Write JSON Lines"),
        ('{"path": "img/a.jpg"}\n{"path": ', "line 2: it is not one whole JSON object"),
        ('{"path": "img/a.jpg", "path": "b"}', "'path' is there twice"),
        ('{"path": "img/a.jpg"}\n{"path": "img/a.jpg", "label": 1}', "line 2: either every row"),
        (
            '{"path": "img/a.jpg", "label": [1]}\n{"path": "img/a.jpg", "label": [1, 2]}',
            "line 2: it has 2 labels",
        ),
        ('{"path": "img/a.jpg", "label": {"a": 1}}', "neither a name nor a number"),
        pytest.param("x" * (2 << 20), "longer than", id="long"),
    ],
)
def test_a_fault_is_named(manifest, text, message):
    with pytest.raises(ServerError, match=f"list.csv.*{message}"):
        manifest(text)


def test_more_labels_than_are_shared(manifest, monkeypatch):
    monkeypatch.setattr("loader_server.sources.labels.column._MOST_SHARED", 2)
    assert manifest(labelled(*"dcbdabca")).labels.tolist() == [3, 2, 1, 3, 0, 1, 2, 0]
    with pytest.raises(ServerError, match="line 6: the label is missing"):
        manifest(labelled(1, 1, 2, 3, "", ""))


def test_val_keeps_the_numbers_of_the_training_list_beside_it(manifest, tmp_path):
    (tmp_path / "train.csv").write_text(labelled("ant", "bee", "cat"))
    assert manifest(labelled("cat", "ant"), "val.csv").labels.tolist() == [2, 0]


def test_the_fingerprint_has_labels_but_no_absolute_path(manifest, tmp_path):
    shutil.copytree("img", "moved")
    here, there = (manifest(CLEAN.replace("img", str(tmp_path / name))) for name in ("img", "moved"))
    assert here.fingerprint == there.fingerprint
    assert manifest(labelled(1)).fingerprint != manifest(labelled(2)).fingerprint


def test_samples_and_a_missing_file(tmp_path, png):
    (tmp_path / "a.png").write_bytes(png(9))
    (tmp_path / "list.csv").write_text("path,label\na.png,4\ngone.png,5\n")
    pipeline = InProcess({"source": {"type": "manifest", "path": tmp_path / "list.csv"}})
    (image, label), missing = pipeline.samples()
    assert (image.unique().tolist(), label) == ([9], 4)
    assert (
        isinstance(missing, Failure) and missing.replaceable and "gone.png cannot be read" in missing.message
    )
    assert list(pipeline.registry.inputs("train").files) == [os.fspath(tmp_path / "list.csv")]
