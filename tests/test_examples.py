import re
import runpy
import sys

import psutil
import pytest

from loader_server.cli.demo.shapes import draw_shapes
from tests.cli.running import call
from tests.kit import ROOT, command_line, make_folder, torchrun

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """As a new user would get it: from `init`."""
    folder = tmp_path_factory.mktemp("examples")
    draw_shapes(folder / "shapes" / "train", 40)
    draw_shapes(folder / "shapes" / "val", 9)
    assert call("init", folder / "shapes", "--config", folder / "data.yaml").exit_code == 0
    return folder / "data.yaml"


def example(name, config, *options):
    done = command_line("run", "--config", config, "--", sys.executable, EXAMPLES / name, config, *options)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def test_sweep(config):
    runs = re.findall(r"loss (\S+), (\d+) samples, \d+ made", example("sweep.py", config, "--epochs", 2))
    assert [samples for _, samples in runs] == ["80"] * 3
    assert len({loss for loss, _ in runs}) > 1


def test_ensemble(config):
    text = example("ensemble.py", config, "--epochs", 1, "--members", 5)
    assert re.findall(r"seed (\d+): accuracy", text) == list(map(str, range(5)))
    assert "ensemble of 5: accuracy" in text


def test_progressive_resizing_decodes_each_image_once(config, capsys):
    runpy.run_path(str(EXAMPLES / "progressive.py"))["train"](
        config.parent / "shapes" / "train", [32, 48, 64]
    )
    epochs = re.findall(r"(\d+) x (\d+), loss \S+ (\d+) images decoded", capsys.readouterr().out)
    assert [(height, width) for height, width, _ in epochs] == [("32", "32"), ("48", "48"), ("64", "64")]
    assert {decoded for *_, decoded in epochs} == {epochs[0][2]}


def test_buckets(tmp_path, capsys):
    for number, size in enumerate([(90, 90), (60, 110), (120, 70)]):
        make_folder(tmp_path / str(number), 9, classes=1, size=size)
    runpy.run_path(str(EXAMPLES / "buckets.py"))["train"](tmp_path, side=64)
    counts = dict(re.findall(r"(\d+ x \d+): (\d+) images", capsys.readouterr().out))
    assert counts == {"64 x 64": "9", "48 x 80": "9", "80 x 48": "9"}


def test_ddp_scores_each_sample_once_and_resumes_on_one_rank(config, serve, tmp_path, monkeypatch, capsys):
    address = serve(config).address
    text = torchrun(EXAMPLES / "ddp.py", address, "--epochs", 2, cwd=tmp_path)
    assert re.findall(r"epoch (\d+): \d+ of 9 right", text) == ["0", "1"]

    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in {**alone, "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["ddp.py", address, "--checkpoint", str(tmp_path / "checkpoint.pt")])
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / "ddp.py"), run_name="__main__")
    assert re.findall(r"epoch (\d+): \d+ of 9 right", capsys.readouterr().out) == ["2"]
