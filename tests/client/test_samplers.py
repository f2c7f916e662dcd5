import hashlib
import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from torch.utils.data import DistributedSampler, RandomSampler

from loader_client import LoaderError
from loader_client.order import Order, checksum
from loader_client.samplers import find_share
from loader_protocol.hashing import word


def indices_of(batches):
    return [index for batch in batches for index in batch[-1].tolist()]


class Owning:
    def __init__(self, rng):
        self.parts = {"rng": rng}

    def __len__(self):
        return 100

    def __iter__(self):
        order = list(range(100))
        self.parts["rng"].shuffle(order)
        return iter(order)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def set_epoch(self, epoch):
        if hasattr(self.inner, "set_epoch"):
            self.inner.set_epoch(epoch)

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


class Strided:
    def __init__(self, rank, world_size, names=("rank", "world_size")):
        vars(self).update(zip(names, (rank, world_size), strict=True))
        self.mine = range(rank, 100, world_size)

    def __len__(self):
        return len(self.mine)

    def __iter__(self):
        return iter(self.mine)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: Owning(np.random.default_rng(seed)),
        lambda seed: Owning(np.random.RandomState(seed)),
        lambda seed: Owning(random.Random(seed)),
        lambda seed: Wrapper(RandomSampler(range(100), generator=torch.Generator().manual_seed(seed))),
    ],
)
def test_a_samplers_own_generators_follow_seed_and_epoch_and_are_put_back(make):
    samplers = [make(0), make(1)]
    one, other = (Order(False, 3, None, sampler) for sampler in samplers)
    assert (
        one.of_epoch(100, 2).indices.tolist()
        == other.of_epoch(100, 2).indices.tolist()
        != one.of_epoch(100, 3).indices.tolist()
    )
    assert list(samplers[0]) == list(make(0))


def test_draws_that_saved_states_rely_on_never_change():
    class Mixed(Owning):
        generator = torch.Generator()

        def __iter__(self):
            own = torch.randint(100, (), generator=self.generator).item()
            return iter([random.randrange(100), np.random.randint(100), torch.randint(100, ()).item(), own])

    seed = int(word("sampler", 3, 2))
    from_torch = torch.randint(100, (), generator=torch.Generator().manual_seed(seed)).item()
    others = [random.Random(seed).randrange(100), np.random.RandomState(seed % 2**32).randint(100)]
    assert Order(False, 3, None, Mixed(None)).of_epoch(100, 2).indices.tolist() == [
        *others,
        from_torch,
        from_torch,
    ]


def test_a_sampler_that_seeds_itself_in_set_epoch_keeps_its_order():
    class Reseeding(Owning):
        def set_epoch(self, epoch):
            self.parts["rng"].seed(epoch)

    drawn = Order(False, 3, None, Reseeding(random.Random())).of_epoch(100, 7)
    assert drawn.indices.tolist() == list(Owning(random.Random(7)))


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DistributedSampler(range(100), 3, rank),
        lambda rank: OrderedDistributedSampler(range(100), 3, rank),
        lambda rank: RepeatAugSampler(range(100), 3, rank, selected_round=0),
        lambda rank: Wrapper(Wrapper(DistributedSampler(range(100), 3, rank))),
        lambda rank: Strided(rank, 3),
        lambda rank: Strided(rank, 3, ("_shard_id", "num_shards")),
        lambda rank: Strided(rank, 3, ("dp_rank", "stride")),
    ],
)
def test_a_sampler_that_shards_itself_is_used_as_it_is_and_resumes_from_rank_0s_state(remote, make):
    def loader(rank):
        return remote(batch_size=8, sampler=make(rank), rank=rank, world_size=3, with_index=True)

    states, images = [], []
    for rank in range(3):
        reference, first, resumed = Wrapper(make(rank)), loader(rank), loader(rank)
        reference.set_epoch(1)
        first.set_epoch(1)
        batches = list(islice(first, 2))
        states.append([first.state_dict()])
        resumed.load_state_dict(states[0][0])
        batches += resumed
        states[-1].append(resumed.state_dict())
        assert indices_of(batches) == list(reference)
        assert (len(first), len(first.sampler), first.world_size) == (len(batches), len(reference), 3)
        images += [hashlib.sha1(image.numpy()).digest() for batch in batches for image in batch[0]]
    assert states == [states[0]] * 3
    assert len(set(images)) == len(images)


@pytest.mark.parametrize(
    "attributes",
    [
        {"device": 0, "num_classes": 4},
        {"world_size": 4},
        {"task_id": 1, "num_tasks": 4},
        {"rank": 0, "world_size": 1},
        {"args": SimpleNamespace(rank=1, world_size=4)},
    ],
)
def test_other_attributes_do_not_make_a_sampler_shard_itself(attributes):
    assert find_share(SimpleNamespace(**attributes)) is None


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (DistributedSampler(range(100), 4, 0), "world_size 2, and this dataset has world_size 4"),
        (DistributedSampler(range(100), 1, 0), "world_size 2, and this dataset has world_size 1"),
        (DistributedSampler(range(100), 2, 0, seed=1), "sampler_seed 0, and this dataset has sampler_seed 1"),
    ],
)
def test_resuming_other_shares_is_refused(remote, now, message):
    loader = remote(sampler=DistributedSampler(range(100), 2, 0))
    next(iter(loader))
    with pytest.raises(LoaderError, match=message):
        remote(sampler=now).load_state_dict(loader.state_dict())


def test_a_state_that_holds_one_ranks_draw_opens(remote):
    loader = remote(sampler=Strided(1, 2), shard=False, with_index=True)
    loader.load_state_dict(loader.state_dict() | {"samples": 16, "draw": checksum(np.arange(1, 100, 2))})
    assert indices_of(loader) == list(range(33, 100, 2))


def test_the_epoch_may_be_set_on_a_sampler_that_shards_itself(remote):
    sampler, reference = (DistributedSampler(range(100), 2, 1) for _ in range(2))
    loader = remote(sampler=sampler, with_index=True)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert indices_of(loader) == list(reference)
        assert loader.state_dict()["epoch"] == epoch


def test_a_peek_leaves_a_sampler_with_a_memory_alone(remote):
    class Rotating(Wrapper):
        def __iter__(self):
            self.inner.append(self.inner.pop(0))
            return iter(self.inner)

    loader = remote(batch_size=2, sampler=Rotating([0, 1, 2, 3]), with_index=True)
    for _ in loader:
        next(iter(loader))
    assert indices_of(loader) == [2, 3, 0, 1]
