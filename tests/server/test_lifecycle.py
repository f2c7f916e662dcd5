"""Starting and stopping: the command, and `loader_server.start`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import loader_server
from loader_client import LoaderTimeout, RemoteDataset
from loader_server import ServerError
from tests.kit import alive, command_line, folder_dataset, one_dataset, wait_until
from tests.server.peers import Command, Peer, family, request, write_config

OWNER = """
import os, sys, time, loader_server
server = loader_server.start(sys.argv[1])
if os.fork() == 0:
    sys.exit()  # A child's exit handlers must leave the server alone.
os.wait()
try:
    print(server.pid, server.socket_dir, flush=True)
    time.sleep(100)
except KeyboardInterrupt:
    print(len(server.status()["loaders"]), flush=True)
sys.stdin.read()
"""
SLOW_MODULE = """
import pathlib, time
pathlib.Path(__file__).with_name("building").touch()
time.sleep(100)
"""


@pytest.fixture
def config(photos, tmp_path):
    large = folder_dataset(photos, [{"Resize": {"size": [200, 200]}}])
    return write_config(tmp_path, one_dataset(large))


def assert_all_end(processes):
    wait_until(lambda: not any(map(alive, processes)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_one_ready_line_and_a_clean_exit_with_batches_on_their_way(config, number):
    with Command(config) as command, Peer(command.ready().address) as peer:
        assert command.line == f"loader-server ready at {command.address}: train (100 samples); 2 workers\n"
        processes = family(command.process.pid)
        peer.greet()
        for epoch in range(20):
            peer.send(request(range(100), id=epoch, epoch=epoch))
        peer.receive()
        # As SLURM does; as Ctrl-C does.
        for process in processes if number == signal.SIGTERM else processes[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert command.process.communicate(timeout=30) == ("", "")
        assert command.process.returncode == 0 and len(processes) == 4
        assert_all_end(processes)
        assert not Path(command.address.removeprefix("ipc://")).exists()


def test_while_it_builds_trainers_are_told_so_and_a_signal_ends_it(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_MODULE)
    config = write_config(tmp_path, one_dataset({"source": {"type": "python", "factory": "slow:build"}}))
    with Command(config) as command:
        wait_until((tmp_path / "building").exists, 90)
        with pytest.raises(LoaderTimeout, match=r"still building its index\. To wait longer"):
            len(RemoteDataset(config, batch_size=1, timeout=1))
        processes = family(command.process.pid)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.process.communicate(timeout=30) == ("", "")
        assert command.process.returncode == 0
        assert_all_end(processes)


def test_a_second_server_is_refused_and_sigkill_leaves_nothing_in_the_way(config):
    with Command(config) as first:
        first.ready()
        second = command_line("--config", config)
        assert second.returncode == 1 and "Traceback" not in second.stderr
        assert f"already running for this config (process {first.process.pid})" in second.stderr
        assert len(RemoteDataset(config, batch_size=10, timeout=30)) == 10
        processes = family(first.process.pid)
        if sys.platform == "linux":
            processes[-1].suspend()  # Even a worker that cannot notice must end.
        first.process.kill()
        assert_all_end(processes)
    with Command(config) as third:
        assert "ready" in third.ready().line


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_a_started_server_outlives_an_interrupt_and_ends_with_its_owner(config, ending):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen([sys.executable, "-c", OWNER, config], **options) as owner:
        pid, folder = owner.stdout.readline().split()
        processes = family(int(pid))
        os.killpg(owner.pid, signal.SIGINT)  # As Ctrl-C does.
        assert owner.stdout.readline() == "2\n"
        assert all(map(alive, processes))
        if ending == "SIGKILL":
            owner.kill()
    assert_all_end(processes)
    assert not Path(folder).exists()


def test_a_start_that_fails_raises_the_reason_and_leaves_nothing(tmp_path):
    children, folders = psutil.Process().children(), os.listdir(os.environ["LOADER_SERVER_SOCKET_DIR"])
    with pytest.raises(ServerError, match="nowhere"):
        loader_server.start(one_dataset(folder_dataset(tmp_path / "nowhere")))
    assert set(psutil.Process().children()) <= set(children)
    assert set(os.listdir(os.environ["LOADER_SERVER_SOCKET_DIR"])) <= set(folders)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_the_server_loads_no_torch_and_the_loop_no_image_library(server):
    for name in ("train", "float", "val"):
        with RemoteDataset(server.address, name, batch_size=10) as data:
            assert len(list(data)) == len(data.targets) // 10
    maps = [" ".join(entry.path for entry in process.memory_maps()) for process in family(server.pid)]
    assert not any("libtorch" in paths or "/dev/shm" in paths for paths in maps)
    assert ["cv2" in paths for paths in maps] == [False, True, True, True]
