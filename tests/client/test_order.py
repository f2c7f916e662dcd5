import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from loader_client import LoaderError
from loader_client.order import Order, permutation
from loader_client.sharding import Sharding
from loader_protocol.hashing import stream
from loader_server.pipeline.keys import Keys


def test_the_hash_is_splitmix64():
    assert stream(np.uint64(0), np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_the_order_and_the_draws_never_change():
    assert permutation(10, seed=0, epoch=0).tolist() == [7, 2, 6, 3, 5, 4, 8, 9, 0, 1]
    assert permutation(1_000_000, seed=7, epoch=3)[:4].tolist() == [419407, 213700, 120206, 439949]
    assert Keys(7, 3, np.array([5]), np.array([11])).draws(2).tolist() == [
        [0.7177407206990649, 0.07594260987417911]
    ]


def test_seed_and_epoch_count_separately():
    orders = {tuple(permutation(30, seed, epoch)) for seed in range(6) for epoch in range(6)}
    assert len(orders) == 36


def test_every_sample_is_as_likely_at_every_position():
    orders = np.array([permutation(8, 0, epoch) for epoch in range(4000)])
    counts = np.array([np.bincount(column) for column in orders.T])
    assert np.abs(counts - 500).max() < 4.5 * np.sqrt(500 * 7 / 8)


@settings(max_examples=600)
@given(
    st.integers(1, 80),
    st.integers(1, 9),
    st.integers(1, 7),
    st.booleans(),
    st.booleans(),
    st.integers(0, 80),
    st.booleans(),
)
def test_steps_cover_the_epoch_once_and_evenly(length, batch, world, drop_last, pad, start, interleaved):
    start = min(start, length)
    splits = [Sharding(batch, rank, world, drop_last, pad, None, interleaved) for rank in range(world)]
    ranks = [list(split.steps(length, start)) for split in splits]
    counts = [len(steps) for steps in ranks]
    positions = sorted(position for steps in ranks for step in steps for position in step.positions)
    remaining, steps_needed = length - start, -(-(length - start) // (batch * world))
    assert counts == [split.count(length, start) for split in splits]
    assert all(0 < len(step.positions) <= batch for steps in ranks for step in steps)
    assert positions == list(range(start, start + len(positions)))
    if drop_last:
        assert len(positions) == remaining - remaining % (batch * world)
        assert set(counts) == {remaining // (batch * world)}
    elif remaining >= steps_needed * world:  # An even split exists.
        assert (len(positions), set(counts)) == (remaining, {steps_needed})
    elif pad:
        assert (len(positions), set(counts)) == (steps_needed * world, {steps_needed})
    else:
        assert (len(positions), set(counts)) == (remaining, {steps_needed, steps_needed - 1})
    for split, steps in zip(splits, ranks, strict=True):
        for number, step in enumerate(steps):
            assert step.reached == max(ranks, key=len)[number].reached
            rest = [later.positions.tolist() for later in split.steps(length, step.reached)]
            assert rest == [later.positions.tolist() for later in steps[number + 1 :]]
        assert split.samples(length) == sum(len(step.positions) for step in split.steps(length))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_sampler_is_drawn_under_seed_and_epoch_and_disturbs_no_generator(generator):
    order = Order(False, 3, None, WeightedRandomSampler([0, 1, 5, 1], 50, generator=generator))
    own = generator or torch.default_generator
    before = own.get_state(), random.getstate(), np.random.get_state()[1].tolist()
    first = order.of_epoch(4, 0).indices.tolist()
    assert torch.equal(own.get_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]
    torch.rand(3, generator=generator)
    assert order.of_epoch(4, 0).indices.tolist() == first != order.of_epoch(4, 1).indices.tolist()
    assert set(first) == {1, 2, 3}


def test_a_samplers_set_epoch_is_called():
    sampler = DistributedSampler(range(9), num_replicas=1, rank=0)
    assert Order(False, 0, None, sampler).of_epoch(9, 4).indices.tolist() == list(sampler)
    assert sampler.epoch == 4


def test_a_sampler_picks_among_the_indices():
    assert Order(False, 0, [10, 20, 30], [2, 2, 0]).of_epoch(40, 0).indices.tolist() == [30, 30, 10]


@pytest.mark.parametrize("indices", [[], [0.5], [True, False], [[1, 2]]])
def test_indices_must_be_whole_numbers(indices):
    with pytest.raises(ValueError, match="whole numbers"):
        Order(False, 0, indices, None)


@pytest.mark.parametrize("index", [-1, 5])
def test_indices_must_exist(index):
    with pytest.raises(LoaderError, match=f"indices holds {index}, but the 5 samples"):
        Order(False, 0, [index], None).of_epoch(5, 0)
