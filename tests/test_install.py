"""The job runs outside the checkout, from what a user would install."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.kit import ROOT, make_folder

CONFIG = """
datasets:
  train:
    source: {type: image_folder, root: photos}
    transforms: [RandomResizedCrop: {size: 16}, ToTensor]
"""
TRAINER = """
import sys, loader_client, loader_protocol, loader_server
assert all(module.__file__.startswith(sys.prefix) for module in (loader_client, loader_protocol, loader_server))
print([tuple(images.shape) for images, _ in loader_client.RemoteDataset("data.yaml", batch_size=6)])
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_feeds_a_loop(origin, tmp_path):
    # The new environment borrows this one's dependencies, but not its editable copy of the project.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("this is not a git checkout")
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", package)
    packages = {"loader_client", "loader_protocol", "loader_server"}
    assert {path.name for path in site.iterdir() if not path.suffix} == packages
    assert {path.parent.name for path in site.glob("*/py.typed")} == packages

    make_folder(tmp_path / "photos", 10)
    (tmp_path / "data.yaml").write_text(CONFIG)
    command = [
        tmp_path / "env/bin/loader-server",
        "run",
        "--config",
        "data.yaml",
        "--",
        python,
        "-c",
        TRAINER,
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert "[(6, 3, 16, 16), (4, 3, 16, 16)]" in run(*command, cwd=tmp_path, env=environment)


@pytest.mark.parametrize("keep", [False, True])
def test_the_readmes_line_for_another_opencv_asks_for_none(keep, tmp_path):
    [(name, value)] = re.findall(r"^(\w+)=(\w+) pip install \.$", (ROOT / "README.md").read_text(), re.M)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    run(*build, cwd=ROOT, env={**os.environ, name: value if keep else ""})
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        [metadata] = [wheel.read(path).decode() for path in wheel.namelist() if path.endswith("METADATA")]
    required = re.findall(r"^Requires-Dist: ([^;\n]+)$", metadata, re.M)
    assert "numpy>=1.26" in required
    assert any("opencv" in each for each in required) != keep
