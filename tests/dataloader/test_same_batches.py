"""Whatever the arguments, the batches are torch's."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from loader_server import DataLoader
from tests.dataloader.examples import Noisy, Stream, Together, draws, mark_worker, plain


class Endless:
    """It has no length, and draws from the trainer's generator as it goes."""

    def __iter__(self):
        while True:
            yield [(torch.randint(9, ()).item(), "a")] * random.randint(1, 3)


def arguments(choose):
    """New objects at each call, as equal as `choose` makes them."""
    size, workers = choose([1, 7, 23]), choose([0, 1, 2, 2, 3, 3])
    kind = choose([Noisy, Noisy, Together, Stream, IterableWrapper])
    dataset = (
        IterableWrapper(range(size)).shuffle().sharding_filter() if kind is IterableWrapper else kind(size)
    )
    given = {"dataset": dataset, "num_workers": workers, "batch_size": choose([None, 1, 4])}
    given["generator"] = choose([None, torch.Generator().manual_seed(5)])
    given["drop_last"] = bool(given["batch_size"]) and choose([False, True])
    given["collate_fn"] = choose([None, None, lambda samples: (samples, draws())])
    if kind in (Noisy, Together):
        weighted = data.WeightedRandomSampler(range(1, size + 1), 11, generator=given["generator"])
        endless = {"batch_sampler": Endless(), "batch_size": 1, "drop_last": False}
        given |= choose([{}, {"shuffle": True}, {"shuffle": True}, {"sampler": weighted}, endless])
    if workers:
        given["persistent_workers"] = choose([False, True])
        given["prefetch_factor"] = choose([None, 1, 5])
        given["worker_init_fn"] = choose([None, mark_worker])
    return given


def history(kind, seed):
    """Three passes, of which the second is abandoned, and the trainer's generators after each."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    loader = kind(**arguments(random.Random(seed).choice))
    # How far torch reads ahead in a stream depends on when it learns that a worker's share has ended.
    racy = loader.persistent_workers and isinstance(loader.dataset, data.IterableDataset)
    lengths = (70, 70 if racy else 2, 70)
    return [(plain(list(itertools.islice(loader, steps))), draws()) for steps in lengths]


@pytest.mark.parametrize("seed", range(20))
def test_the_same_batches_in_the_same_order(seed):
    assert history(DataLoader, seed) == history(data.DataLoader, seed)


def test_out_of_order_gives_every_batch_once():
    loader = DataLoader(range(40), 4, num_workers=2, in_order=False)
    assert sorted(batch.tolist() for batch in loader) == torch.arange(40).view(10, 4).tolist()


def test_many_workers_and_a_deep_prefetch():
    def run(kind):
        torch.manual_seed(1)
        return plain(list(kind(range(1100), None, num_workers=9, prefetch_factor=120)))

    assert run(DataLoader) == run(data.DataLoader)


def test_two_live_iterators():
    def run(kind):
        torch.manual_seed(1)
        loader = kind(Noisy(), 3, shuffle=True, num_workers=2)
        return plain(list(zip(loader, loader, strict=True)))

    assert run(DataLoader) == run(data.DataLoader)
