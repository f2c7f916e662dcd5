import os
import re

from tests.cli.running import call
from tests.kit import command_line, make_folder


def test_the_demo_learns_shares_and_leaves_nothing(tmp_path):
    done = command_line("demo", "--steps", 90, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    curves = [list(map(float, line.split(" > "))) for line in re.findall(r"lr \S+ +(.* > .*)", done.stdout)]
    assert len(curves) == 3 and all(curve[-1] < curve[0] for curve in curves)
    assert min(curve[-1] / curve[0] for curve in curves) < 0.9  # The best rate reaches about 0.7.
    used, made = re.search(r"used (\d+) .* made (\d+)", done.stdout.replace(",", "")).groups()
    assert int(used) == 3 * 90 * 32 and int(made) < int(used) / 2
    assert not list(tmp_path.glob("loader*"))


def test_the_demo_takes_the_training_split_of_a_folder(tmp_path):
    make_folder(tmp_path / "train", 33)
    make_folder(tmp_path / "val", 6)
    done = call("demo", tmp_path, "--steps", 6)
    assert done.exit_code == 0 and "train (33 samples)" in done.stdout, done.stderr


def test_the_demo_needs_classes(photos):
    done = call("demo", photos / "class0")
    assert done.exit_code == 1 and "a subfolder for each of two or more classes" in done.stderr
