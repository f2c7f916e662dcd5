"""The three orders beyond the plain one: a batch sampler's, repeats, and buckets."""

import copy
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from loader_client import LoaderError, RemoteDataset
from loader_client.batching import Batching
from loader_client.buckets import nearest_buckets
from loader_client.cursor import Position
from loader_client.order import Order
from loader_client.sharding import Ranks
from tests.kit import stream_digest

BUCKETS = [(32, 32), (24, 40), (40, 24), (16, 64)]
worlds, batch_sizes = st.integers(1, 6), st.integers(1, 7)


def deal(order, size, world, batch_size, start=None, drop_last=False, pad=True, sizes=None):
    """Each rank's steps, and the epoch's order."""
    info = SimpleNamespace(name="train", size=size, params={"size": 1}, fields=["sizes"])
    connection = SimpleNamespace(info=lambda: info, field=lambda name: sizes, try_params=lambda params: None)
    epoch, ranks = order.of_epoch(size, 2), []
    for rank in range(world):
        buckets = BUCKETS if sizes else []
        batching = Batching(connection, order, Ranks(rank, world, True), batch_size, drop_last, pad, buckets)
        ranks.append(steps := list(batching.steps(epoch, start or Position(2))))
        assert [step.last for step in steps] == [step is steps[-1] for step in steps]
        if not start:
            assert batching.totals(2) == (len(steps), sum(len(step.positions) for step in steps))
    return ranks, epoch


def after(step):
    return Position(2, step.reached, False, step.by_bucket)


def listed(ranks, first=0, stop=None):
    return [[step.positions.tolist() for step in steps[first:stop]] for steps in ranks]


def flat(ranks, first=0, stop=None):
    return sorted(itertools.chain.from_iterable(itertools.chain.from_iterable(listed(ranks, first, stop))))


@settings(max_examples=200)
@given(
    st.lists(st.lists(st.integers(0, 19), min_size=1, max_size=6), min_size=1, max_size=20),
    worlds,
    worlds,
    st.data(),
)
def test_a_batch_samplers_batches_are_dealt_whole_and_resume_on_any_world_size(batches, world, other, data):
    order = Order(False, 0, None, batches, batches=True)
    ranks, epoch = deal(order, 20, world, None)

    def in_turn(ranks):
        steps = itertools.chain.from_iterable(itertools.zip_longest(*ranks))
        return [epoch.at(step.positions).tolist() for step in steps if step]

    steps = -(-len(batches) // world)
    assert in_turn(ranks) == list(itertools.islice(itertools.cycle(batches), steps * world))
    assert len(set(flat(ranks))) == len(flat(ranks))
    assert in_turn(deal(order, 20, world, None, pad=False)[0]) == batches
    if len(batches) >= world:
        assert (
            in_turn(deal(order, 20, world, None, drop_last=True)[0])
            == batches[: len(batches) // world * world]
        )
    step = data.draw(st.integers(1, steps))
    start = after(ranks[0][step - 1])
    assert listed(deal(order, 20, world, None, start)[0]) == listed(ranks, step)
    assert in_turn(deal(order, 20, other, None, start, pad=False)[0]) == batches[step * world :]


@settings(max_examples=200)
@given(st.integers(1, 70), st.integers(2, 4), worlds, batch_sizes, worlds, batch_sizes, st.data())
def test_copies_go_to_different_ranks_and_the_epoch_keeps_its_length(
    size, repeats, world, batch, other, other_batch, data
):
    order = Order(True, 0, None, None, repeats=repeats)
    ranks, epoch = deal(order, size, world, batch, pad=False)
    plain = Order(True, 0, None, None).of_epoch(size, 2).indices
    assert epoch.indices.tolist() == plain.repeat(repeats)[:size].tolist()
    assert flat(ranks) == list(range(size))
    assert len({len(steps) for steps in deal(order, size, world, batch)[0]}) == 1
    for steps in ranks:
        copies = Counter(epoch.at(np.array(flat([steps]), int)).tolist())
        assert max(copies.values(), default=0) <= -(-repeats // world)
    step = data.draw(st.integers(1, len(ranks[0])))
    start = after(ranks[0][step - 1])
    assert listed(deal(order, size, world, batch, start, pad=False)[0]) == listed(ranks, step)
    assert flat(deal(order, size, other, other_batch, start, pad=False)[0]) == flat(ranks, step)


image_sizes = st.lists(
    st.sampled_from([(50, 50), (50, 50), (30, 50), (60, 35), (10, 90)]), min_size=1, max_size=70
)


@settings(max_examples=300)
@given(image_sizes, worlds, batch_sizes, worlds, batch_sizes, st.booleans(), st.data())
def test_buckets_give_each_sample_once_in_equal_steps_and_resume_anywhere(
    sizes, world, batch, other, other_batch, pad, data
):
    order, size = Order(True, 0, None, None), len(sizes)
    ranks, epoch = deal(order, size, world, batch, pad=pad, sizes=sizes)
    bucket_of, counts = nearest_buckets(sizes, BUCKETS), {len(steps) for steps in ranks}
    for step in itertools.chain(*ranks):
        assert 0 < len(step.positions) <= batch
        assert {BUCKETS[number] for number in bucket_of[epoch.at(step.positions)]} == {
            tuple(step.params["size"])
        }
    positions = flat(ranks)
    assert positions[:size] == list(range(size)) and len(set(positions)) == len(positions)
    assert max(counts) == -(
        -sum(-(-count // batch) for count in Counter(bucket_of.tolist()).values()) // world
    )
    assert len(counts) == 1 if pad else len(positions) == size
    if len(counts) > 1 or len(positions) > size:  # Nothing was left to split.
        assert {len(step.positions) for steps in ranks for step in steps[max(0, max(counts) - 2) :]} == {1}
    step = data.draw(st.integers(1, max(counts)))
    start = after(ranks[0][step - 1])
    assert listed(deal(order, size, world, batch, start, pad=pad, sizes=sizes)[0]) == listed(ranks, step)
    rest = deal(order, size, other, other_batch, start, pad=False, sizes=sizes)[0]
    assert flat(rest) == [position for position in flat(ranks, step) if position < size]


@settings(max_examples=100)
@given(image_sizes, worlds, batch_sizes, st.data())
def test_drop_last_leaves_only_full_buckets_and_steps(sizes, world, batch, data):
    order = Order(True, 0, None, None)
    steps = (
        sum(count // batch for count in Counter(nearest_buckets(sizes, BUCKETS).tolist()).values()) // world
    )
    if not steps:
        with pytest.raises(LoaderError, match="drop_last=True would leave nothing"):
            deal(order, len(sizes), world, batch, drop_last=True, sizes=sizes)
        return
    ranks, _ = deal(order, len(sizes), world, batch, drop_last=True, sizes=sizes)
    assert [[len(step.positions) for step in own] for own in ranks] == [[batch] * steps] * world
    step = data.draw(st.integers(1, steps))
    resumed, _ = deal(order, len(sizes), world, batch, after(ranks[0][step - 1]), drop_last=True, sizes=sizes)
    assert listed(resumed) == listed(ranks, step)


def test_an_image_takes_the_nearest_ratio_and_then_the_nearest_area():
    sizes = [(300, 300), (900, 1000), (400, 900), (2000, 700), (0, 0)]
    assert nearest_buckets(sizes, [(256, 256), (1024, 1024), (256, 512), (512, 256)]).tolist() == [
        0,
        1,
        2,
        3,
        0,
    ]


class ClassesBySamples:
    """P classes by K samples. It has no length, and shuffles its own lists."""

    def __init__(self, labels, p, k):
        self.groups = {label: np.flatnonzero(np.array(labels) == label).tolist() for label in set(labels)}
        self.p, self.k = p, k

    def __iter__(self):
        for group in self.groups.values():
            random.shuffle(group)
        left = {label: len(group) for label, group in self.groups.items()}
        while len(labels := [label for label, count in left.items() if count >= self.k]) >= self.p:
            for number in torch.randperm(len(labels))[: self.p].tolist():
                left[labels[number]] -= self.k
                yield from self.groups[labels[number]][left[labels[number]] :][: self.k]


@pytest.mark.parametrize("as_batches", [False, True])
def test_a_sampler_that_shuffles_its_own_lists_resumes_in_a_later_epoch(remote, as_batches):
    labels = remote().targets

    def loader():
        sampler = ClassesBySamples(labels, 2, 4)
        if as_batches:
            return remote(batch_size=None, batch_sampler=BatchSampler(sampler, 8, False), with_index=True)
        return remote(batch_size=8, sampler=sampler, with_index=True)

    first, orders = loader(), []
    for _ in range(3):
        states, batches, length = [], [], len(first)
        for batch in first:
            next(iter(first))
            states.append(first.state_dict())
            batches.append(batch)
        assert length == len(batches)
        assert all(sorted(Counter(batch[1].tolist()).values()) == [4, 4] for batch in batches)
        orders.append(tuple(batch[2][0].item() for batch in batches))
    assert len(set(orders)) == 3
    resumed = loader()
    resumed.load_state_dict(states[3])
    assert stream_digest(resumed) == stream_digest(batches[4:])
    assert stream_digest(resumed) == stream_digest(first)


class Pool:
    """It hands out a shuffled pool over several epochs."""

    def __init__(self):
        self.pool, self.used = np.arange(12), 0

    def __iter__(self):
        if not self.used:
            np.random.shuffle(self.pool)
        start, self.used = self.used, (self.used + 4) % 12
        return iter(self.pool[start : start + 4].tolist())


class ShufflesAfterwards:
    def __init__(self):
        self.order = list(range(30))

    def __iter__(self):
        yield from self.order
        random.shuffle(self.order)


def test_a_sampler_that_needs_its_memory_keeps_it():
    pool, afterwards = Order(False, 0, None, Pool()), Order(False, 0, None, ShufflesAfterwards())
    assert sorted(np.concatenate([pool.of_epoch(12, epoch).indices for epoch in range(3)])) == list(range(12))
    assert len({afterwards.of_epoch(30, epoch).draw for epoch in range(4)}) == 4


class Replacing:
    def __init__(self, order):
        self.order = order

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, self.order[np.random.permutation(30)]

    def __iter__(self):
        return iter(self.order.tolist())


@pytest.mark.parametrize("order", [np.arange(30), torch.arange(30)])
def test_a_sampler_that_replaces_its_list_by_a_shuffled_one_forgets_too(order):
    used, fresh = (Order(False, 0, None, Replacing(copy.deepcopy(order))) for _ in range(2))
    draws = [used.of_epoch(30, epoch).draw for epoch in range(3)]
    assert len(set(draws)) == 3 and fresh.of_epoch(30, 2).draw == draws[2]


def test_a_batch_sampler_that_shards_itself_is_used_as_it_is(remote):
    def batches(rank):
        return BatchSampler(DistributedSampler(range(100), 3, rank), 5 + rank, False)

    first = remote(batch_size=None, batch_sampler=batches(0))
    first.batch_sampler.sampler.set_epoch(4)
    list(itertools.islice(first, 2))
    for rank in range(3):
        reference, loader = (
            batches(rank),
            remote(batch_size=None, batch_sampler=batches(rank), with_index=True),
        )
        reference.sampler.set_epoch(4)
        loader.load_state_dict(first.state_dict())
        assert len(loader) == len(loader.batch_sampler) == len(reference)
        assert [batch[2].tolist() for batch in loader] == list(reference)[2:]


def test_other_batches_are_refused_at_resume(remote):
    loader = remote(batch_size=None, batch_sampler=[[0, 1], [2], [3]])
    next(iter(loader))
    with pytest.raises(LoaderError, match="saved with draw"):
        remote(batch_size=None, batch_sampler=[[0], [1, 2], [3]]).load_state_dict(loader.state_dict())
    repeated = remote(shuffle=True, repeats=3).state_dict()
    with pytest.raises(LoaderError, match="saved with repeats 3, and this dataset has repeats None"):
        remote(shuffle=True).load_state_dict(repeated)


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sampler": [[0], []]}, "a batch of 0 samples"),
        ({"batch_sampler": [0, 1]}, "Pass it as sampler="),
        ({"batch_sampler": [[0, 100]]}, "holds 100"),
        ({"batch_sampler": ([n] for n in range(3))}, "used up after one epoch"),
        ({"batch_sampler": BatchSampler(Endless(), 1000, False)}, "may never end"),
        ({"batch_size": 4, "sampler": Endless()}, "may never end"),
        ({"batch_size": 4, "batch_sampler": [[0]]}, "Leave out batch_size"),
        ({}, "needs a batch_size"),
        ({"batch_size": 4, "repeats": 3}, "needs shuffle=True"),
        ({"batch_size": 4, "repeats": 3, "sampler": DistributedSampler(range(9), 2, 0)}, "a rank of its own"),
        ({"batch_size": 4, "repeats": 3, "buckets": BUCKETS}, "not both"),
        ({"batch_size": 4, "buckets": [512]}, "pairs of"),
        ({"batch_size": 4, "buckets": BUCKETS}, "params: {size: 512}"),
    ],
)
def test_what_cannot_work_is_refused(server, options, message):
    with (
        pytest.raises((LoaderError, TypeError, ValueError), match=message),
        RemoteDataset(server.address, "train", **options) as loader,
    ):
        next(iter(loader))
