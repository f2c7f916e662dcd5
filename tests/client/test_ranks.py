import json

import numpy as np
import pytest
import torch

from loader_client import LoaderError
from tests.kit import stream_digest, torchrun


@pytest.fixture
def rank_1_of_2(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_the_world_size_changes_no_byte(remote):
    ranks = [remote(batch_size=11, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    together = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert stream_digest(together) == stream_digest(remote(shuffle=True))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"shuffle": True}, [3, 3]),
        ({}, [3, 2]),
        ({"pad": True}, [3, 3]),
        ({"shuffle": True, "pad": False}, [3, 2]),
    ],
)
def test_where_no_even_split_exists_only_training_repeats_samples(remote, options, steps):
    ranks = [
        list(remote(batch_size=1, indices=range(5), rank=rank, world_size=2, with_index=True, **options))
        for rank in range(2)
    ]
    assert [len(batches) for batches in ranks] == steps
    assert {batch[2].item() for batches in ranks for batch in batches} == set(range(5))


def test_an_unshuffled_pass_on_several_ranks_must_say_whether_to_shard(remote, rank_1_of_2):
    with pytest.raises(LoaderError, match=r"shard=True .* shard=False"):
        list(remote())
    sizes = [
        sum(len(y) for _, y in remote(**how))
        for how in ({"shard": True}, {"shard": False}, {"shuffle": True})
    ]
    assert sizes == [50, 100, 50]


def test_slurms_task_number_is_not_a_rank(remote, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert len(remote(batch_size=10, shuffle=True)) == 10


def test_ranks_are_read_at_first_use_and_may_not_change(remote, monkeypatch):
    early, late = remote(batch_size=10, shuffle=True), remote(batch_size=10, shuffle=True)
    assert len(early) == 10
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(late) == 5
    with pytest.raises(LoaderError, match="first used as rank 0 of 1, and is now rank 1 of 2"):
        list(early)


def test_after_a_peek_several_ranks_need_set_epoch(remote, rank_1_of_2):
    loader = remote(shuffle=True)
    next(iter(loader))
    with pytest.raises(LoaderError, match="Call set_epoch"):
        list(loader)
    loader.set_epoch(0)
    assert len(list(loader)) == len(list(loader)) == len(loader)


RANK_SCRIPT = """
import json, pathlib, sys
import torch, torch.distributed as dist
from loader_client import RemoteDataset

loader = RemoteDataset(sys.argv[1], "train", batch_size=7, shuffle=True, indices=range(99), with_index=True)
dist.init_process_group("gloo")
log = []
for epoch in range(2):
    for _, _, indices in loader:
        total = torch.tensor(len(indices))
        dist.all_reduce(total)
        log.append({"indices": indices.tolist(), "total": total.item(), "state": loader.state_dict()})
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(log))
dist.destroy_process_group()
"""


def test_a_real_torchrun_of_two_processes(server, remote, tmp_path):
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    torchrun(tmp_path / "rank.py", server.address, cwd=tmp_path)
    logs = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    steps = list(zip(*logs, strict=True))
    alone = remote(shuffle=True, indices=range(99), with_index=True)
    expected = torch.cat([batch[2] for _ in range(2) for batch in alone]).tolist()
    assert [index for step in steps for rank in step for index in rank["indices"]] == expected
    assert all(first["state"] == second["state"] for first, second in steps)
    assert [step[0]["total"] for step in steps[:8]] == [14] * 6 + [13, 2]
    alone.load_state_dict(steps[2][0]["state"])
    assert torch.cat([batch[2] for batch in alone]).tolist() == expected[42:99]


def test_shard_takes_what_equals_a_bool_and_refuses_the_rest(remote, rank_1_of_2):
    assert [remote(shuffle=True, shard=shard).world_size for shard in (0, np.False_, 1)] == [1, 1, 2]
    for wrong in (2, "false"):
        with pytest.raises(ValueError, match="shard must be True, False or None"):
            remote(shard=wrong)
