import io
import shutil
from itertools import islice

import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from loader_client import LoaderError, RemoteDataset
from tests.kit import folder_dataset, one_dataset, stream_digest


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def endlessly(loader):
    while True:
        yield from loader


def state_after(loader, steps):
    list(islice(loader, steps))
    return loader.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "drop_last": True},
        {"sampler": WeightedRandomSampler([1] * 100, 70)},
    ],
)
def test_it_resumes_at_every_step(remote, options):
    original = remote(batch_size=30, **options)
    states, digests = [original.state_dict()], []
    for batch in islice(endlessly(original), 13):
        states.append(through_a_file(original.state_dict()))
        digests.append(stream_digest([batch]))
    for step, state in enumerate(states[:9]):
        resumed = remote(batch_size=30, **options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert len(resumed) == len(original)
        assert [stream_digest([batch]) for batch in islice(endlessly(resumed), 5)] == digests[step : step + 5]


def test_it_resumes_on_another_world_size_and_batch_size(remote):
    whole = list(remote(batch_size=1, shuffle=True))
    states = [state_after(remote(batch_size=7, shuffle=True, rank=r, world_size=2), 3) for r in range(2)]
    assert states[0] == states[1]
    ranks = [remote(batch_size=5, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(states[0])
    assert stream_digest(batch for step in zip(*ranks, strict=True) for batch in step) == stream_digest(
        whole[42:]
    )


@pytest.mark.parametrize(("steps", "epoch", "left"), [(2, 0, 2), (2, 1, 4), (4, 0, 0), (4, 1, 4)])
def test_set_epoch_keeps_a_restored_place_only_in_its_own_epoch(remote, steps, epoch, left):
    resumed = remote(batch_size=25)
    resumed.load_state_dict(state_after(remote(batch_size=25), steps))
    resumed.set_epoch(epoch)
    assert len(list(resumed)) == left
    resumed.set_epoch(epoch)
    assert len(list(resumed)) == 4


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ({"seed": 1}, {"seed": 2}, "saved with seed 1, and this dataset has seed 2"),
        ({"shuffle": True}, {}, "order 'shuffled', and this dataset has order 'sequential'"),
        ({"indices": range(50)}, {"indices": range(1, 51)}, "order 'sequential over indices .* over indices"),
        ({"sampler": [1, 2] * 20}, {"sampler": [2, 1] * 20}, "saved with draw .* has draw"),
    ],
)
def test_a_changed_order_is_refused_with_both_values(remote, saved, now, message):
    with pytest.raises(LoaderError, match=message):
        remote(**now).load_state_dict(state_after(remote(**saved), 1))


def test_the_state_follows_moved_data_but_not_changed_data(remote, serve, photos, tmp_path):
    state, copies = state_after(remote(shuffle=True), 2), {}
    for name in ("moved", "smaller", "renamed"):
        copies[name] = folder_dataset(shutil.copytree(photos, tmp_path / name, copy_function=shutil.copy))
    (tmp_path / "smaller/class0/00000.jpg").unlink()
    (tmp_path / "renamed/class0/00000.jpg").rename(tmp_path / "renamed/class1/00000.jpg")
    address = serve({"workers": 1, "datasets": copies}).address

    def resume(name):
        with RemoteDataset(address, name, batch_size=16, shuffle=True) as loader:
            loader.load_state_dict(state)
            return stream_digest(loader)

    assert resume("moved") == stream_digest(list(remote(shuffle=True))[2:])
    with pytest.raises(LoaderError, match="size 100, and this dataset has size 99"):
        resume("smaller")
    with pytest.raises(LoaderError, match=f"fingerprint '{state['fingerprint']}', and this dataset has"):
        resume("renamed")


def test_a_version_1_state_always_opens(serve, photos):
    state = {
        "version": 1,
        "epoch": 2,
        "samples": 97,
        "complete": False,
        "size": 100,
        "fingerprint": "4575dd482f7deccd",
        "seed": 5,
        "order": "shuffled",
    }
    address = serve(one_dataset(folder_dataset(photos))).address
    with RemoteDataset(address, batch_size=8, shuffle=True, seed=5, with_index=True) as loader:
        loader.load_state_dict(state)
        assert [batch[2].tolist() for batch in loader] == [[87, 52, 25]]


@pytest.mark.parametrize(
    ("state", "message"), [({"version": 2}, "Upgrade"), ({"lr": 0.1}, "not a RemoteDataset's")]
)
def test_what_is_not_a_state_is_refused(remote, state, message):
    with pytest.raises(LoaderError, match=message):
        remote().load_state_dict(state)
