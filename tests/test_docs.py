"""The manual's snippets run, its configs parse, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import loader_server
from loader_client import RemoteDataset
from loader_server.config.reader import read_config
from loader_server.pipeline.recipe import Recipe
from loader_server.sources.table import parse_source
from tests.kit import ROOT, command_line, make_folder, run_python

PAGES = [
    path for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "protos/*.md") for path in ROOT.glob(pattern)
]
RUN_ELSEWHERE = ("README.md", "frameworks.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def each_block(language, skip=()):
    return [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in sorted(PAGES)
        if page.name not in skip
        for number, block in enumerate(blocks(page, language))
    ]


def test_the_readmes_changed_line_gives_batches(photos, tmp_path):
    before = f"""
from torchvision import datasets, transforms
steps = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
dataset = datasets.ImageFolder({str(photos)!r}, steps)
"""
    after = "print(type(train).__module__.split('.')[0], [len(images) for images, _ in train])"
    printed = run_python(before + blocks(ROOT / "README.md", "python")[0] + after, folder=tmp_path)
    assert printed == "loader_server [64, 36]\n"


def test_the_readmes_two_commands_lead_from_photos_to_a_training_loop(tmp_path):
    make_folder(tmp_path / "photos", 70)
    _, script = blocks(ROOT / "README.md", "python")
    (tmp_path / "train.py").write_text(script)
    for command in blocks(ROOT / "README.md", "sh")[1].splitlines():
        words = [sys.executable if word == "python" else word for word in shlex.split(command, comments=True)]
        done = command_line(*words[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    shapes = [f"{epoch} torch.Size([{size}, 3, 224, 224])" for epoch in range(2) for size in (64, 6)]
    assert done.stdout.splitlines()[-4:] == shapes


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The folder that the snippets assume, with a server running for it."""
    folder = tmp_path_factory.mktemp("project")
    make_folder(folder / "photos/train", 30)
    config = YAML().load(blocks(ROOT / "docs/moving.md", "yaml")[0])
    for block in blocks(ROOT / "docs/batches.md", "yaml"):
        config["datasets"].update(YAML().load(block)["datasets"])
    YAML().dump(config, folder / "data.yaml")
    with loader_server.start(folder / "data.yaml", workers=1) as server:
        yield folder, server


@pytest.mark.parametrize("snippet", each_block("python", skip=RUN_ELSEWHERE))
def test_python_snippets_run(snippet, project, monkeypatch):
    folder, server = project
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LOADER_SERVER_SOCKET_DIR", str(server.socket_dir))
    names = {"RemoteDataset": RemoteDataset}
    exec(snippet, names)
    if re.search(r"\bimages, labels\b", snippet):
        assert names["images"].shape == (len(names["labels"]), 3, 224, 224)


@pytest.mark.parametrize("snippet", each_block("yaml"))
def test_configs_parse(snippet, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", snippet):
        monkeypatch.setenv(name, "value")
    (tmp_path / "my_transforms.py").write_text("def sharpen(image): return image")
    (tmp_path / "my_text.py").write_text("def tokenizer(length): return str.split")
    monkeypatch.setattr(sys, "path", list(sys.path))
    if snippet.startswith("classes:"):  # Alternatives, a line each.
        sources = [
            {"type": "image_folder", "root": ".", **YAML().load(line)} for line in snippet.splitlines()
        ]
        assert all(parse_source(source, "", tmp_path).classes for source in sources)
        return
    data = YAML(typ="safe").load(snippet)
    dataset = {"source": {"type": "image_folder", "root": "."}}
    if data.keys() <= {"source", "params", "transforms"}:
        data = {"datasets": {"train": dataset | data}}
    for section in read_config({"datasets": {"train": dataset}} | data).settings.datasets.values():
        assert parse_source(section.source, "", tmp_path).type == section.source["type"]
        assert len(Recipe("train", section, tmp_path).transforms) >= len(section.transforms)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
        target = Path(page.parent, path) if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
