"""The failures of torch.multiprocessing that docs/errors.md lists, each in a program of its own."""

import json
import shutil
import subprocess
import sys

import pytest

import loader_server
from loader_client import RemoteDataset
from tests.kit import NORMALIZE, ROOT, folder_dataset, one_dataset, stream_digest, wait_until
from tests.server.peers import await_no_trainers, family, write_config

PROGRAMS = [sys.executable, "-m", "tests.faults.programs"]
LARGE = [{"RandomResizedCrop": {"size": 224}}, NORMALIZE]
SMALL_SHM = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
NO_SHM = (
    'mkdir -p "$0" && touch "$0/null" "$0/urandom" && mount --bind /dev/null "$0/null"'
    ' && mount --bind /dev/urandom "$0/urandom" && mount --rbind "$0" /dev'
)


@pytest.fixture(scope="module")
def own_server(photos):
    large = folder_dataset(photos, [{"RandomResizedCrop": {"size": 128}}])
    with loader_server.start({"workers": 2, "cache": {"memory": 0}, "datasets": {"train": large}}) as running:
        yield running


def run(program, argument, prefix=()):
    command = [*prefix, *PROGRAMS, program, argument]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def digests(server, seeds):
    datasets = (RemoteDataset(server.address, batch_size=50, shuffle=True, seed=seed) for seed in seeds)
    return [stream_digest(data.set_epoch(0) or data) for data in datasets]


@pytest.mark.parametrize(("mount", "shm"), [(SMALL_SHM, []), (NO_SHM, None)], ids=["64MB", "none"])
def test_batches_larger_than_dev_shm(tmp_path, photos, mount, shm):
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', tmp_path / "dev"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    config = write_config(tmp_path, one_dataset(folder_dataset(photos, LARGE)))
    batches = [["torch.float32", 128, 3, 224, 224]] * 4  # Two of them are a DataLoader's.
    assert run("serve_and_train", config, prefix) == {"batches": batches, "shm": shm, "shared": False}


def test_200_experiments_and_2000_kept_batches_under_ulimit_128(own_server):
    seen = run("many_experiments_and_kept_labels", own_server.address)
    for early, late in (seen["experiments"], seen["labels"]):
        assert (late["descriptors"], late["threads"]) == (early["descriptors"], early["threads"])
        assert late["children"] == late["shared mappings"] == 0
        assert late["MB"] < early["MB"] + 15  # The pixels come to over 180 MB.
    assert seen["kept"] == 2000


def test_a_dataloaders_experiments_kept_batches_pools_forks_and_spawns():
    seen = run("dataloaders", "")
    for early, late in (seen["experiments"], seen["labels"]):
        assert late["descriptors"] == early["descriptors"] and late["children"] == early["children"]
        assert late["threads"] == early["threads"] and late["shared mappings"] == 0
    assert seen["kept"] == 2000
    assert seen["pool"] == seen["torch"] and len(set(seen["torch"])) == 4
    assert seen["child"] == seen["parent"] == seen["spawned"] == seen["torch"][0]


def test_an_ensemble_on_a_pool_and_a_fork_in_mid_pass(own_server):
    seen, expected = run("forks", own_server.address), digests(own_server, range(15))
    assert seen["pool"] == expected and len(set(expected)) == 15
    assert seen["child"] == seen["parent"] == expected[0]


def test_spawned_models_whose_parent_has_dropped_the_dataset(own_server):
    assert run("spawns", own_server.address) == digests(own_server, [0]) * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory maps")
def test_a_dead_trainers_memory_is_given_back(own_server):
    def slabs():
        maps = (entry for process in family(own_server.pid) for entry in process.memory_maps())
        return sum(entry.pss for entry in maps if "loader-server-samples" in entry.path)

    command = [*PROGRAMS, "train_for_ever", own_server.address]
    with subprocess.Popen(command, cwd=ROOT) as trainer:
        try:
            wait_until(lambda: slabs() > 20e6, 90)
        finally:
            trainer.kill()
    assert await_no_trainers(own_server)["window_used"] == 0
    wait_until(lambda: slabs() == 0)
