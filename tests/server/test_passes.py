import json
import random

from loader_client import RemoteDataset
from loader_server.server.passes import Passes
from loader_server.workers.messages import INDEX_BITS
from tests.cli.running import call
from tests.kit import folder_dataset, one_dataset, wait_until


def answers(passes, dataset, indices, epoch=0, chunk=10, ranks=1):
    keys = [position << INDEX_BITS | index for position, index in enumerate(indices)]
    chunks = [
        keys[rank::ranks][start : start + chunk]
        for start in range(0, len(keys) // ranks, chunk)
        for rank in range(ranks)
    ]
    return [passes.will_recur(dataset, 100, epoch, each) for each in chunks]


def test_only_a_first_unshuffled_pass_is_not_kept():
    assert not any(answers(passes := Passes(), "test", range(100), ranks=2))
    assert not any(answers(passes, "other", range(0, 90, 3)))
    assert all(answers(passes, "test", range(100)))
    assert all(answers(Passes(), "test", range(100), epoch=1))


def test_beside_training_validation_is_kept_from_its_first_pass():
    order = random.Random(0).sample(range(100), 100)
    assert all(answers(Passes(), "train", order))
    assert all(answers(passes := Passes(), "train", order, chunk=1))
    assert all(answers(passes, "val", range(100)))


def test_inference_fills_the_disk_but_no_memory(serve, photos, tmp_path):
    def state():
        return json.loads(call("status", "--address", server.address, "--json").stdout)["servers"][0]

    server = serve(one_dataset(folder_dataset(photos), cache={"dir": str(tmp_path), "memory": "20MB"}))
    with RemoteDataset(server.address, "train", batch_size=10, shuffle=False) as data:
        batches = iter(data)
        for _ in range(3):
            next(batches)
        assert state()["cache_bytes"] == 0
        wait_until(lambda: state()["disk_bytes"] > 300_000)
        assert len(list(batches)) == 7 and len(list(data)) == 10
        assert state()["cache_bytes"] > 10**6
