"""How many of a request's samples go to one worker."""

import math

from loader_server.server.state import Job

_CHUNK_SECONDS = 0.1
"""Long enough that the server's cost for a chunk is small, and short enough to keep trainers' turns fair."""
_CHUNK_BYTES = 16 << 20
_CHUNK_SAMPLES = 4096


def next_keys(job: Job, workers: int, idle_workers: int) -> list[int]:
    """The job's next keys that nobody is making. Its first unplanned key must be one."""
    group, remaining = job.group, len(job.keys) - job.planned
    most = 1
    if (cost := group.cost).seconds:
        spread = math.ceil(len(job.keys) * job.client.depth / (2 * workers))  # Two chunks for each worker.
        affordable = max(group.min_chunk, min(spread, int(_CHUNK_SECONDS / cost.seconds)))
        most = max(1, min(affordable, _CHUNK_BYTES // max(1, cost.size), _CHUNK_SAMPLES))
    pieces = max(math.ceil(remaining / most), idle_workers)
    keys = job.keys[job.planned : job.planned + math.ceil(remaining / pieces)]
    table = group.tables.get(job.epoch, {})
    if not table.keys().isdisjoint(keys):
        keys = keys[: next(row for row, key in enumerate(keys) if key in table)]
    # A key that a worker was lost on goes alone, so that the next loss points at one sample.
    for row, key in enumerate(keys if group.strikes else ()):
        if (job.epoch, key) in group.strikes:
            return keys[: max(1, row)]
    return keys
