"""A server under the limits that batch schedulers set either works or names the limit."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest

from loader_client import RemoteDataset
from loader_server.server.probe import ask_report
from tests.kit import folder_dataset, one_dataset, stream_digest

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="macOS does not enforce limits on memory")


@contextlib.contextmanager
def limited(limits, photos, folder):
    config = folder / "data.yaml"
    config.write_text(json.dumps(one_dataset(folder_dataset(photos))))
    shell = ["bash", "-c", f'ulimit {limits}; exec "$@"', "-"]
    command = [*shell, sys.executable, "-m", "loader_server", "--config", config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def epochs(address):
    with RemoteDataset(address, "train", batch_size=10, shuffle=True, seed=1) as loader:
        return [stream_digest(loader) for _ in range(3)]


@pytest.mark.parametrize(
    "limits", ["-v 12000000 -f 10000000", "-v 1000000 -d 400000 -n 64", "-f 10000", "-f 100"]
)
def test_the_same_samples_are_served_within_the_limits(limits, photos, tmp_path, server):
    with limited(limits, photos, tmp_path) as process:
        ready = process.stdout.readline()
        assert "ready at" in ready, process.stderr.read()
        address = ready.split("ready at ")[1].split(": ")[0]
        assert epochs(address) == epochs(server.address)
        report = ask_report(address)
    assert report.restarts == 0
    assert (report.cache.hits > 0) == (limits != "-f 100")  # That is less than the memory cache's index.


@pytest.mark.parametrize("limit", ["-v 700000", "-d 350000", "-f 0", "-n 20"])
def test_a_limit_that_is_too_small_is_named(limit, photos, tmp_path):
    with limited(limit, photos, tmp_path) as process:
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and f"`ulimit {limit[:2]}` allows {limit[3:]} " in said
    assert "Traceback" not in said
