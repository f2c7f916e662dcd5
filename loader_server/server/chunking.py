"""Which keys go into the next chunk."""

import math

from loader_protocol.messages import MAX_INDEX
from loader_server.server.state import Job
from loader_server.workers.messages import INDEX_BITS

_CHUNK_SECONDS = 0.15
"""Long enough that the server's cost for a chunk is small, and short enough to keep trainers' turns fair."""
_CHUNK_BYTES = 16 << 20
_CHUNK_SAMPLES = 4096
_STARTING_SAMPLES = 4096
"""Until a trainer has had so many, its other ranks may yet connect."""


def next_chunk(job: Job, workers: int, idle_workers: int) -> list[int]:
    group = job.group
    if job.repeats == 1 or not group.cost.decodes or group.summary.has_state or group.faults:
        return _next_keys(job, workers, idle_workers, copies=1)
    return _with_copies(job, _next_keys(job, workers, idle_workers, min(job.repeats, job.client.share[1])))


def _next_keys(job: Job, workers: int, idle_workers: int, copies: int) -> list[int]:
    """The job's next keys that nobody is computing. Its first unplanned key must be one."""
    group, remaining = job.group, len(job.keys) - job.planned
    most = 1
    if (cost := group.cost).seconds:
        spread = math.ceil(len(job.keys) * job.client.depth / (2 * workers))  # Two chunks for each worker.
        affordable = max(group.summary.min_chunk, min(spread, int(_CHUNK_SECONDS / cost.seconds)))
        most = max(1, min(affordable, _CHUNK_BYTES // max(1, cost.size), _CHUNK_SAMPLES) // copies)
    pieces = max(math.ceil(remaining / most), idle_workers)
    keys = job.keys[job.planned : job.planned + math.ceil(remaining / pieces)]
    table = group.tables.get(job.epoch, {})
    if not table.keys().isdisjoint(keys):
        keys = keys[: next(row for row, key in enumerate(keys) if key in table)]
    # A key that a worker was lost on goes alone, so that the next loss points at one sample.
    for row, key in enumerate(keys if group.faults else ()):
        if (job.epoch, key) in group.faults:
            return keys[: max(1, row)]
    return keys


def _with_copies(job: Job, keys: list[int]) -> list[int]:
    """Adds the other copies of these samples, as far as a rank will ask this server for them."""
    group, stride = job.group, job.client.share[1]
    cursors: dict[int, int] = {}
    for member in group.members:
        if member.share[1] == stride:
            cursors[member.share[0]] = min(member.cursor, cursors.get(member.share[0], member.cursor))
    absent = 0 if job.client.delivered < _STARTING_SAMPLES else math.inf
    table, chunk = group.tables.get(job.epoch, {}), set(keys)
    for key in keys:
        position = key >> INDEX_BITS
        first = position - position % job.repeats
        for other in range(first, min(first + job.repeats, MAX_INDEX)):
            copy = key + (other - position << INDEX_BITS)
            if copy not in table and cursors.get(other % stride, absent) <= group.offset(job.epoch, copy):
                chunk.add(copy)
    return sorted(chunk)
