"""Killed and frozen workers, fork servers, servers and trainers."""

import itertools
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import loader_server
from benchmarks.chaos import BLOWS, chaos, plan_blows
from benchmarks.soak import soak, trend
from loader_client import LoaderError, LoaderTimeout, RemoteDataset
from loader_client.receive import link
from tests.kit import folder_dataset, make_folder, one_dataset, stream_digest, wait_until
from tests.server.peers import Command, await_no_trainers, family, write_config

LARGE = [{"RandomResizedCrop": {"size": 128}}]
TRAINER = """
import os, signal, sys
from loader_client import RemoteDataset
data = RemoteDataset(sys.argv[1], batch_size=10, shuffle=True, prefetch_batches=30, timeout=2)
try:
    for epoch in range(10**6):
        for step, (images, labels) in enumerate(data):
            print(int(images.sum()), flush=True)
            if (epoch, step) == (0, 0):
                os.kill(os.getpid(), signal.SIGSTOP)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


@pytest.fixture(scope="module")
def victim(photos):
    with loader_server.start(one_dataset(folder_dataset(photos, LARGE))) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(victim):
    with connect(victim.address) as data:
        return [list(data), list(data)]


def connect(server, **options):
    data = RemoteDataset(
        server, **{"batch_size": 10, "shuffle": True, "prefetch_batches": 2, "timeout": 60, **options}
    )
    data.set_epoch(0)
    return data


def stream_with(data, blows):
    """Two epochs, with each blow struck after that many batches."""
    for step, batch in enumerate(itertools.chain(data, data), 1):
        yield batch
        blows.get(step, lambda: None)()


@pytest.mark.parametrize("who", [slice(2, 4), slice(1, 2)], ids=["workers", "fork server"])
def test_the_work_of_killed_children_is_redone(victim, undisturbed, who):
    restarts, processes = await_no_trainers(victim)["restarts"], family(victim.pid)
    descriptors = processes[0].num_fds()

    def freeze():
        # Only what is asked next is held up.
        wait_until(lambda: victim.status()["trainers"][0]["delivered"] == 30)
        for worker in processes[2:]:
            worker.suspend()

    def kill():
        wait_until(lambda: any(trainer["held"] for trainer in victim.status()["trainers"]))
        for process in processes[who]:
            process.kill()

    with connect(victim.address, prefetch_batches=1) as data:
        assert stream_digest(stream_with(data, {2: freeze, 3: kill})) == stream_digest(
            itertools.chain(*undisturbed)
        )
    wait_until(lambda: len(victim.status()["loaders"]) == 2 and processes[0].num_fds() <= descriptors)
    assert victim.status()["restarts"] >= restarts + 2 and len(family(victim.pid)) == 4


def test_a_trainer_rides_through_a_restart_and_refuses_other_data(tmp_path, photos, undisturbed):
    root = shutil.copytree(photos, tmp_path / "photos")
    config = write_config(tmp_path, one_dataset(folder_dataset(root, LARGE)))
    servers = [Command(config)]

    def restart(*options):
        servers[-1].__exit__()
        servers.append(Command(config, *options))

    try:
        with connect(config) as data:
            stream = stream_with(data, {3: lambda: restart("--workers", "1")})
            assert stream_digest(stream) == stream_digest(itertools.chain(*undisturbed))
            make_folder(root / "class0", 1)
            with pytest.raises(
                LoaderError, match=r"other data \(101 samples\) than this run began with \(100"
            ):
                list(stream_with(data, {1: restart}))
            shutil.rmtree(root / "class0" / "class0")
            write_config(tmp_path, one_dataset(folder_dataset(root)))
            restart()
            with pytest.raises(LoaderError, match="other transforms or options"):
                list(data)
    finally:
        servers[-1].__exit__()


def test_a_frozen_server_is_named_in_the_time_out_and_used_again_when_it_thaws(
    victim, undisturbed, monkeypatch
):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 0.5)
    server_process = psutil.Process(victim.pid)
    with connect(victim.address, timeout=4) as data:
        try:
            with pytest.raises(LoaderTimeout, match="the server has gone silent"):
                list(stream_with(data, {1: server_process.suspend}))
        finally:
            server_process.resume()
        data.set_epoch(1)
        assert stream_digest(data) == stream_digest(undisturbed[1])


def test_ctrl_c_ends_a_wait_and_the_state_resumes_exactly(victim, undisturbed):
    server_process, seen = psutil.Process(victim.pid), []
    ctrl_c = threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with connect(victim.address) as data:
        try:
            with pytest.raises(KeyboardInterrupt):
                seen.extend(stream_with(data, {1: lambda: (server_process.suspend(), ctrl_c.start())}))
        finally:
            ctrl_c.cancel()
            server_process.resume()
        data.load_state_dict(data.state_dict())
        assert stream_digest([*seen, *data]) == stream_digest(undisturbed[0])


def test_a_frozen_trainer_blocks_nobody_goes_on_afterwards_and_exits_without_a_server(victim, undisturbed):
    server_process = psutil.Process(victim.pid)
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, victim.address], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            trainer = psutil.Process(child.pid)
            wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED, 90)
            thaw = victim.status()["uptime"] + 2.5  # Longer than its timeout.
            with connect(victim.address) as other:
                assert stream_digest(stream_with(other, {})) == stream_digest(itertools.chain(*undisturbed))
            wait_until(lambda: victim.status()["uptime"] > thaw)
            trainer.resume()
            sums = [int(images.sum()) for images, _ in itertools.chain(*undisturbed)]
            assert [int(child.stdout.readline()) for _ in sums] == sums
            server_process.suspend()
            trainer.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0].endswith("interrupted\n") and child.returncode == 0
        finally:
            server_process.resume()
            child.kill()


def test_the_soak_reads_both_sides_and_tells_growth_from_warming_up():
    trends, _ = soak(seconds=1, pause=0.05)
    assert len(trends) == 12 and all(each.late > 0 for each in trends)
    assert trend("server", "MB", [10, 50, 90, 90, 91, 90, 92, 91]).flat
    assert not trend("server", "descriptors", list(range(20))).flat


def test_chaos_in_short():
    outcomes = chaos(plan_blows(len(BLOWS), seed=1), seed=1)
    assert all(outcome.steps > 9 and outcome.digest == outcome.undisturbed for outcome in outcomes)
    assert len({outcome.digest for outcome in outcomes}) == 4
