"""Batches of images with like aspect ratios.

A sample keeps its position in the epoch's order, and so its augmentation. Each bucket's samples are cut into
batches in that order, and batches come in the order of their first samples. What follows a step depends only on
how many samples of each bucket have been taken, so those counts are all that a checkpoint needs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.order import EpochOrder, Indices
from loader_client.sharding import Sharding, Step
from loader_protocol.messages import Params

Size = tuple[int, int]

_BLOCK = 4096


def nearest_buckets(sizes: Sequence[Size], buckets: Sequence[Size]) -> Indices:
    """For each image, the bucket with the nearest aspect ratio and, among equal ones, the nearest area."""
    unique, inverse = np.unique(np.array(sizes).clip(1) @ (1 << 32, 1), return_inverse=True)
    ours, theirs = np.log(buckets), np.log([unique >> 32, unique & 0xFFFFFFFF]).T
    nearest = []
    for block in np.split(theirs, range(_BLOCK, len(theirs), _BLOCK)):
        height, width = (block[:, None] - ours).T
        nearest.append((np.abs(height - width) + 1e-6 * np.abs(height + width)).argmin(0))
    return np.concatenate(nearest)[inverse]


class _Batch(NamedTuple):
    bucket: int
    positions: Indices


def bucket_steps(
    sharding: Sharding, order: EpochOrder, buckets: Sequence[Size], of_index: Indices, taken: Sequence[int]
) -> Iterator[Step]:
    """This rank's steps, once so many samples of each bucket have been taken."""
    of_position, counts = of_index[order.indices], list(taken) or [0] * len(buckets)
    ends = np.cumsum(np.bincount(of_position, minlength=len(buckets)))
    queues = np.split(np.argsort(of_position, kind="stable"), ends[:-1])
    previous = None
    for batches in _deal(queues, counts.copy(), sharding):
        for bucket, positions in batches:
            counts[bucket] += len(positions)
        turn, number = divmod(sharding.rank, len(batches))
        if not turn or sharding.pad:
            bucket, positions = batches[number]
            if previous:
                yield previous
            positions = positions + turn * len(of_position)  # The same indices, with another augmentation.
            size: Params = {"size": list(buckets[bucket])}
            previous = Step(positions, sum(counts), False, tuple(counts), size, queues[bucket])
    if previous:
        yield previous._replace(last=True)


def _deal(queues: list[Indices], taken: list[int], sharding: Sharding) -> Iterator[list[_Batch]]:
    """The batches of each step. Those of the last two steps are split until every rank has one."""
    size, world = sharding.batch_size, sharding.world_size
    while True:
        batches = [
            _Batch(bucket, queue[start : start + size])
            for bucket, queue in enumerate(queues)
            for start in range(taken[bucket], len(queue) - (size - 1 if sharding.drop_last else 0), size)
        ]
        batches.sort(key=lambda batch: batch.positions[0])
        steps = len(batches) // world if sharding.drop_last else -(-len(batches) // world)
        if not steps:
            return
        if steps <= 2 and not sharding.drop_last:
            _split(batches, steps * world)
        for number in range(max(1, steps - 2)):
            yield (step := batches[number * world : (number + 1) * world])
            for bucket, positions in step:
                taken[bucket] += len(positions)


def _split(batches: list[_Batch], wanted: int) -> None:
    while len(batches) < wanted:
        largest = max(reversed(range(len(batches))), key=lambda number: len(batches[number].positions))
        bucket, positions = batches[largest]
        if len(positions) == 1:
            return
        batches[largest : largest + 1] = [_Batch(bucket, half) for half in np.array_split(positions, 2)]
