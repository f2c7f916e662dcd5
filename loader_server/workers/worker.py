"""A worker process: takes a task, writes its samples into the slab that came with it, and reports."""

import contextlib
import time

import numpy as np

from loader_server.pipeline.keys import Keys
from loader_server.pipeline.packing import Packer
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.pipeline.results import Failure
from loader_server.sources.storage.urls import redact
from loader_server.workers.channel import Channel
from loader_server.workers.messages import INDEX_BITS, INDEX_MASK, Call, Done, Inspect, Recheck, Task
from loader_server.workers.profiler import profiling


def serve_tasks(channel: Channel, registry: DatasetRegistry, arena: memoryview) -> None:
    with contextlib.suppress(EOFError):
        while True:
            for task in channel.receive():
                match task:
                    case Task():
                        with profiling(task.traced) as profile:
                            done = _perform(task, registry, arena[task.slab])
                        channel.send(
                            done._replace(profile=profile) if profile.sped_up or profile.seconds else done
                        )
                    case Recheck():
                        channel.send(_recheck(task, registry))
                    case Inspect():
                        channel.send(registry.inspect(task.dataset))
                    case Call(dataset, function, arguments):
                        channel.send(function(registry.dataset(dataset), *arguments))


def _perform(task: Task, registry: DatasetRegistry, slab: memoryview) -> Done:
    began, cpu = time.monotonic(), time.process_time()
    dataset, packed = registry.dataset(task.dataset), np.array(task.keys, np.int64)
    positions, indices = packed >> INDEX_BITS, packed & INDEX_MASK
    keys = Keys(
        task.seed,
        task.epoch,
        positions,
        indices,
        task.pass_count,
        task.known_bad,
        task.will_recur,
        task.params,
    )
    if task.verdict:
        index = int(keys.indices[0])
        message = f"{task.dataset}: {dataset.source.name(index)} (index {index}) {task.verdict}"
        return Done([Failure(redact(message), replaceable=False)])
    memory, counts = registry.memory, registry.counts
    layout = memory and memory.layout
    for cached in (True, False):
        counts.hits = counts.misses = counts.disk_hits = counts.disk_read = 0
        computation = dataset.listed(task.field, keys) if task.field else dataset.compute(keys, cached)
        packer = Packer(slab)
        packer.pack(computation.samples)
        # Memory may have been given back under the reads. The stand-ins in the user's code check each read.
        if dataset.source.has_state or layout == (memory and memory.layout):
            break
    times = time.monotonic() - began, time.process_time() - cpu
    uses = counts.hits, counts.misses, counts.disk_hits, counts.disk_read
    return Done(
        packer.runs,
        packer.used,
        packer.size,
        *times,
        *uses,
        dataset.is_cached(computation),
        computation.basis(),
    )


def _recheck(task: Recheck, registry: DatasetRegistry) -> list[bool]:
    dataset = registry.dataset(task.dataset)
    return [
        dataset.is_current(np.array(keys) & INDEX_MASK, task.pass_count, basis) for keys, basis in task.chunks
    ]
