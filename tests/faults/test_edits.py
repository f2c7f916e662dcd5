"""Files that change under a running server, and under one that loses its fork server."""

import logging
import os
import textwrap

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from loader_client import LoaderError, RemoteDataset
from loader_server.config.reader import read_config
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.workers.build import build_all
from loader_server.workers.messages import Build
from tests.kit import wait_until
from tests.server.peers import write_config

MODULE = """
import os, pathlib, sqlite3
import cv2, numpy as np
from PIL import Image

class Photos:
    def __init__(self, reader):
        self.paths, self.reader = sorted(pathlib.Path("photos").rglob("*.png")), reader
        self.labels = [int(line) for line in open("labels.csv")]
    def __len__(self): return len(self.paths)
    def __getitem__(self, index):
        path = str(self.paths[index])
        pixels = cv2.imread(path) if self.reader == "cv2" else np.asarray(Image.open(path))
        return pixels, self.labels[0]

def run(code):
    exec(code)
    return [0]
"""


def paint(root, level, names=range(40)):
    noise = np.random.default_rng(0).integers(level, level + 20, (16, 16, 3), np.uint8)
    for name in names:
        (path := root / "photos" / "a" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).save(root / "new", "PNG")
        (root / "new").replace(path)


def python(factory, optimize="auto", **kwargs):
    source = {"type": "python", "factory": f"edited_data:{factory}", "kwargs": kwargs, "optimize": optimize}
    return {"source": source}


DATASETS = {
    "folder": {"source": {"type": "image_folder", "root": "photos"}},
    "pillow": python("Photos", reader="pillow"),
    "cv2": python("Photos", "none", reader="cv2"),  # The stand-in would show which file it opens.
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    paint(tmp_path, 10)
    (tmp_path / "edited_data.py").write_text(MODULE)
    (tmp_path / "labels.csv").write_text("3\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def configure(project, datasets=DATASETS):
    return write_config(project, {"workers": 2, "datasets": datasets})


def connect(server, name, **options):
    return RemoteDataset(server.address, name, batch_size=4, prefetch_batches=1, timeout=60, **options)


def levels(batches):
    return {int(images.min()) // 100 for images, _ in batches}


def test_rewritten_images_reach_new_trainers_at_once_and_running_ones_from_their_next_epoch(project, serve):
    server = serve(configure(project))
    for name in DATASETS:
        paint(project, 10)
        with connect(server, name) as ahead, connect(server, name) as behind:
            next(iter(paused := connect(server, name)))  # The window keeps everything for it.
            assert [levels(ahead), levels(ahead), levels(behind)] == [{0}] * 3
            assert bool(behind.stats()["shared"]) == (name != "cv2")  # OpenCV opens files unseen.
            paint(project, 200)
            with connect(server, name) as new:
                assert levels(new) == {2}
            assert levels(list(behind)[1:]) == {2}  # The first batch was prefetched.
        paused.close()


def test_losing_the_fork_server_after_edits_costs_only_time(project, serve, caplog):
    server = serve(configure(project))
    trainers = [connect(server, name) for name in DATASETS]
    before = [list(data) for data in trainers]
    paint(project, 10, ["new", "newer"])
    (project / "photos" / "a" / "notes.txt").touch()
    (project / "edited_data.py").write_text(f"# A comment is no edit.\n{MODULE}")
    with caplog.at_level(logging.WARNING):
        for name in DATASETS:
            assert len(connect(server, name)) == 10
    assert caplog.text.count("2 file(s) were added and 0 removed") == 3
    (project / "labels.csv").write_text("4\n")
    (project / "edited_data.py").write_text(MODULE.replace("labels[0]", "labels[0] + 10"))
    for process in psutil.Process(server.pid).children(recursive=True)[::-1]:
        process.kill()
    for data, batches in zip(trainers, before, strict=True):
        with data:
            assert [labels.tolist() for _, labels in data] == [labels.tolist() for _, labels in batches]
    with pytest.raises(LoaderError, match=r"(labels\.csv|edited_data\.py) has changed.*Restart the server"):
        len(connect(server, "pillow"))
    assert len(connect(server, "folder")) == 10


def test_data_that_cannot_be_rebuilt_is_named_and_other_datasets_go_on(project, serve):
    unseen = python("run", code="os.close(os.open('labels.csv', os.O_RDONLY))")
    server = serve(configure(project, {"folder": DATASETS["folder"], "unseen": unseen}))
    with connect(server, "unseen") as data, connect(server, "folder") as other:
        list(data), list(other)
        (project / "labels.csv").write_text("4\n")
        psutil.Process(server.pid).children()[0].kill()
        with pytest.raises(LoaderError, match=r"cannot build it as it was: .*labels\.csv has changed"):
            wait_until(lambda: not list(data))  # Its workers may outlive it for some passes.
        assert len(list(other)) == 10


def built(project, code):
    registry = DatasetRegistry(
        read_config(configure(project, {"train": python("run", code=textwrap.dedent(code))}))
    )
    registry.dataset("train")
    return registry


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("labels.csv", "pathlib.Path('labels.csv').read_text()"),
        ("labels.csv", "np.loadtxt('labels.csv')"),
        ("labels.csv", "global kept; kept = open('labels.csv', 'r+')"),
        ("labels.db", "sqlite3.connect('labels.db').close()"),
        (
            "labels.parquet",
            "import pyarrow.parquet as pq; pq.read_table('labels.parquet', use_threads=False)",
        ),
        ("../elsewhere/far_module.py", "import sys; sys.path.append('../elsewhere'); import far_module"),
    ],
)
def test_an_edit_to_whatever_the_factory_read_is_found(project, monkeypatch, name, code):
    (project / "elsewhere").mkdir()
    (project / "elsewhere" / "far_module.py").write_text("LABEL = 1\n")
    (inner := project / "project").mkdir()
    for file in ("edited_data.py", "labels.csv"):
        (project / file).rename(inner / file)
    (inner / "labels.db").touch()
    pyarrow.parquet.write_table(pyarrow.table({"label": [1]}), inner / "labels.parquet")
    monkeypatch.chdir(inner)
    registry = built(inner, code)
    os.utime(name)
    assert registry.inspect("train") == ("", "")
    (inner / name).write_text("LABEL = 2\n")
    assert f"{os.path.basename(name)} has changed" in registry.inspect("train").edit


def test_an_edit_during_the_build_is_found(project):
    registry = built(project, "open('labels.csv').close(); os.system('echo 4 > labels.csv')")
    assert "labels.csv has changed" in registry.inspect("train").edit


def test_what_the_factory_writes_is_no_input(project):
    code = """
        open("labels.csv").close()
        pathlib.Path("new.csv").write_text("5")
        os.replace("new.csv", "labels.csv")
        open("build.log", "a").close(), open("build.log").close()
    """
    registry = built(project, code)
    (project / "build.log").write_text("more")
    assert registry.inspect("train") == ("", "")


@pytest.mark.parametrize("kind", ["image_folder", "manifest", "segmentation"])
def test_a_second_build_gives_the_first_ones_samples(project, kind):
    (project / "list.csv").write_text("path\nphotos/a/1.png\nphotos/a/2.png\n")
    (project / "masks").mkdir()
    for number in range(40):
        Image.new("L", (16, 16), 1).save(project / "masks" / f"{number}.png")
    keys = {
        "image_folder": {"root": "photos"},
        "manifest": {"path": "list.csv"},
        "segmentation": {"images": "photos", "masks": "masks"},
    }
    config = read_config(configure(project, {"train": {"source": {"type": kind, **keys[kind]}}}))
    first, record = build_all(Build(config, list(config.settings.datasets), b""), None)
    paint(project, 10, ["new", "../b/new"])
    (project / "photos" / "a" / "7.png").unlink()
    (project / "list.csv").write_text("path\nphotos/a/3.png\n")
    second, rebuilt = build_all(Build(config, list(config.settings.datasets), record.record), None)
    assert (rebuilt.summaries, rebuilt.lost) == (record.summaries, {})
    names = [
        [each.source("train").name(n) for n in range(each.source("train").size)] for each in (first, second)
    ]
    assert names[0] == names[1]
    edit, warning = second.inspect("train")
    assert (
        "list.csv has changed" in edit
        if kind == "manifest"
        else "2 file(s) were added and 1 removed" in warning
    )
