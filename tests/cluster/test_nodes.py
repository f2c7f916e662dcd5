"""What `--ray` decides before Ray is involved: which nodes, and which files they are sent."""

import json
from pathlib import Path

import pytest

from loader_server.cluster import modules
from loader_server.cluster.modules import Modules
from loader_server.cluster.selector import NodeSelector
from loader_server.config.reader import read_config
from loader_server.errors import ServerError


def node(name, alive=True, labels=None, **resources):
    names = {"NodeID": name, "NodeManagerHostname": name, "NodeManagerAddress": "192.0.2.1"}
    return {**names, "Alive": alive, "Labels": labels or {}, "Resources": resources}


NODES = [
    node("head"),
    node("small", CPU=2.0),
    node("large", CPU=32.0, labels={"role": "worker"}),
    node("dead", alive=False, CPU=8.0, labels={"role": "worker"}),
    node("gpu", CPU=16.0, GPU=4.0, labels={"role": "worker"}),
]


@pytest.mark.parametrize(
    ("label", "workers", "expected"),
    [
        (None, "auto", {"small": 2, "large": 32}),
        (None, 4, {"small": 2, "large": 4}),
        ("role = worker", "auto", {"large": 32, "gpu": 16}),
        ("role=other", "auto", {}),
    ],
)
def test_chosen_nodes(label, workers, expected):
    assert {node.id: node.workers for node in NodeSelector.parse(label, workers).among(NODES)} == expected


@pytest.mark.parametrize("label", ["", "role", "=worker"])
def test_a_label_needs_a_key_and_a_value(label):
    with pytest.raises(ServerError, match="KEY=VALUE"):
        NodeSelector.parse(label, "auto")


def gather(folder, factory):
    for name in [
        "mine.py",
        "kit/__init__.py",
        "kit/deep/more.py",
        "loose/data.py",
        "venv/lib.py",
        "kit/a.jpg",
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"# {name}")
    config = {"datasets": {"train": {"source": {"type": "python", "factory": factory}}}}
    (folder / "data.yaml").write_text(json.dumps(config))
    return Modules.gather(read_config(folder / "data.yaml"))


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("mine:build", "mine.py"),
        ("./mine.py: Mine.build", "mine.py"),
        ("kit:build", "kit/__init__.py"),
        ("loose.data:build", "loose/data.py"),
        ("loose/data.py:build", "loose/data.py"),
    ],
)
def test_the_named_module_travels_with_its_neighbours_and_no_data(tmp_path, factory, named):
    found = gather(tmp_path, factory)
    assert found.named == {"train": [Path(named)]}
    assert set(map(str, found.files)) == {named, "mine.py", "kit/__init__.py", "kit/deep/more.py"}


def test_nothing_travels_for_an_installed_module(tmp_path):
    assert not gather(tmp_path, "torchvision.datasets:CIFAR10").files


def test_too_much_code_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "MAX_BYTES", 20)
    with pytest.raises(ServerError, match="a folder of their own"):
        gather(tmp_path, "mine:build")


def test_a_node_uses_its_own_files_only_if_they_are_the_same(tmp_path):
    base, sent = tmp_path / "base", tmp_path / "sent"
    found = gather(base, "mine:build")
    assert found.unpack(sent, base) == base
    (base / "kit/deep/more.py").write_text("# older")
    assert found.unpack(sent, base) == found.unpack(sent, tmp_path / "absent") == sent
    assert (sent / "kit/deep/more.py").read_text() == "# kit/deep/more.py"
