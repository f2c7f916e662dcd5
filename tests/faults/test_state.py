"""What a user's Dataset leaves behind in a worker."""

import psutil
import pytest

import loader_server
from loader_client import RemoteDataset
from tests.kit import InProcess, wait_until
from tests.server.peers import await_no_trainers


def dataset(name, **keys):
    return {"source": {"type": "python", "factory": f"tests.faults.stateful:{name}", **keys}}


@pytest.fixture(scope="module")
def running():
    datasets = {"fresh": dataset("Halving"), "kept": dataset("Halving", persistent=True)}
    datasets["records"] = dataset("Records")
    with loader_server.start({"workers": 2, "cache": {"window": 0}, "datasets": datasets}) as server:
        yield server


def connect(server, name="fresh", **options):
    return RemoteDataset(server.address, name, batch_size=4, timeout=60, **options)


def column(batches, number):
    return {value for batch in batches for value in batch[number].tolist()}


def test_each_pass_gets_fresh_workers_and_the_old_ones_end(running):
    with connect(running, shuffle=True) as data:
        for epoch in (0, 1, 2, 2, 2, 0):
            data.set_epoch(epoch)
            assert column(data, 0) == {50}
    await_no_trainers(running)
    wait_until(lambda: len(psutil.Process(running.pid).children(recursive=True)) <= 5)  # 2 may be persistent.


def test_trainers_in_other_epochs_or_with_other_indices_disturb_no_worker(running):
    trainers = [connect(running), connect(running), connect(running, indices=range(63, -1, -1))]
    trainers[1].set_epoch(5)
    batches = [batch for step in zip(*trainers, strict=True) for batch in step]
    for data in trainers:
        data.close()
    assert column(batches, 0) == {50} and column(batches, 1) == {1}
    assert len(column(batches, 2)) <= 12


def test_persistent_workers_keep_their_state(running):
    with connect(running, "kept") as data:
        assert min(column([batch for _ in range(8) for batch in data], 0)) < 50


def test_workers_have_positions_of_their_own_in_a_file_without_a_name(running):
    with connect(running, "records") as data:
        assert [value for batch in data for value in batch.tolist()] == list(range(200))


def test_bytes_and_text_count_towards_a_chunks_size():
    assert InProcess(dataset("Blobs")).packed().size > 20 * 100_000
