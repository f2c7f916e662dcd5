"""Two real ranks run every case in one job."""

import json

from tests.kit import torchrun

SCRIPT = """
import json, pathlib, sys
from itertools import islice
import torch, torch.distributed as dist
from torch.utils.data import DistributedSampler
from loader_client import LoaderError, RemoteDataset, agreement

dist.init_process_group("gloo")
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()

def make(name="train", batch_size=10, **options):
    return RemoteDataset(sys.argv[1], name, batch_size=batch_size, **options)

def at_epoch(epoch, **options):
    loader = make(shuffle=True, **options)
    loader.set_epoch(epoch)
    return list(loader)

def with_size(size):
    loader = make("sized", shuffle=True)
    loader.set_params(size=size)
    list(loader)

def resumed_alone():
    loader = make(shuffle=True)
    if rank == 0:
        loader.load_state_dict(loader.state_dict() | {"samples": 20})
    list(loader)

class Independent:
    rank, world_size = rank, 2
    def __len__(self): return 30
    def __iter__(self): return iter(torch.randint(100, (30,)).tolist())

def several():
    loaders = [make(shuffle=True, seed=seed) for seed in range(3)]
    for loader in loaders[::-1] if rank else loaders:
        list(loader)

def validation():
    for _ in range(2):
        for options in [{"shuffle": True}, {"name": "val", "shard": False}][: 2 - rank]:
            list(make(**options))
        if rank == 0:
            list(make("val", shuffle=True, seed=9))

def peeks():
    loader = make(shuffle=True)
    if rank == 0:
        list(islice(loader, 3))
    loader.set_epoch(4)
    for _ in range(2):
        for _ in loader:
            if rank == 0:
                next(iter(loader))
                list(islice(loader, 2))

def many(count):
    loader = make(shuffle=True, indices=range(4))
    for _ in range(count):
        list(loader)
        list(make(shuffle=True, indices=range(4)))

def growth():
    agreement._SLOTS, keys = 2, []
    for _ in range(2):
        for _ in range(2):
            many(4)
        dist.barrier()
        keys.append(store.num_keys())
        dist.barrier()
    assert keys[0] == keys[1], keys

CASES = {
    "seed": lambda: list(make(shuffle=True, seed=42 + rank)),
    "explicit": lambda: list(make(shuffle=True, seed=rank, rank=rank, world_size=2)),
    "epoch": lambda: at_epoch(rank),
    "long epoch": lambda: at_epoch(rank, batch_size=2),
    "resume": resumed_alone,
    "indices": lambda: list(make(shard=True, indices=range(rank, 50 + rank))),
    "dataset": lambda: list(make(["train", "val"][rank], shuffle=True)),
    "draw": lambda: list(make(sampler=[rank] * 20)),
    "batch size": lambda: list(make(shuffle=True, batch_size=10 + rank)),
    "params": lambda: with_size(16 + rank),
    "same params": lambda: with_size(16),
    "repeats": lambda: list(make(shuffle=True, repeats=1 + rank)),
    "buckets": lambda: list(make("sized", shuffle=True, buckets=[(16, 16), (16, 24 + rank)])),
    "batches": lambda: list(make(batch_size=None, batch_sampler=[[0, 1], [2]] if rank else [[0], [1, 2]])),
    "sampler's seed": lambda: list(make(sampler=DistributedSampler(range(100), seed=rank))),
    "equal shares": lambda: list(make(sampler=Independent())),
    "several": several,
    "validation": validation,
    "peeks": peeks,
    "subgroups": lambda: list(make(shuffle=True, seed=rank, rank=0, world_size=2)),
    "unsharded": lambda: list(make(shuffle=True, seed=rank, shard=False)),
    "shares": lambda: list(make(sampler=DistributedSampler(range(100)))),
    "growth": growth,
}
said = {}
for name, case in CASES.items():
    try:
        case()
    except LoaderError as error:
        said[name] = str(error)
    dist.barrier()
for life in range(2):  # What a restarted process has forgotten, while the store has not.
    agreement._made.clear()
    agreement._attempt.cache_clear()
    list(make(shuffle=True, seed=life))
    dist.barrier()
pathlib.Path(f"{rank}.json").write_text(json.dumps(said))
dist.destroy_process_group()
"""
DISAGREEMENTS = {
    "seed": "about the seed: it is 4",
    "explicit": "about the seed",
    "epoch": "about the epoch",
    "long epoch": "about the epoch",
    "resume": "about the place to resume from",
    "indices": "over indices",
    "dataset": "about the dataset",
    "draw": "about the sampler's draw",
    "batch size": "about the batch size",
    "params": "about the param",
    "repeats": "repeats",
    "buckets": "buckets",
    "batches": "about the sampler's draw",
    "sampler's seed": "about the sampler_seed",
    "equal shares": "the same samples as rank",
}


def test_ranks_that_disagree_get_an_error_and_no_others(server, tmp_path):
    (tmp_path / "rank.py").write_text(SCRIPT)
    torchrun(tmp_path / "rank.py", server.address, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    said = first | second
    assert said.keys() == DISAGREEMENTS.keys()
    assert [name for name, words in DISAGREEMENTS.items() if words not in said[name]] == []
