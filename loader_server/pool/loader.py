"""A loader process: takes a task, writes its samples into the slab that came with it, and reports."""

import contextlib
import os
import time

import numpy as np

from loader_server.pipeline.keys import Keys
from loader_server.pipeline.library import Dataset, Library
from loader_server.pipeline.packing import Packer
from loader_server.pool.channel import Channel
from loader_server.pool.orders import INDEX_BITS, INDEX_MASK, Done, Failure, Started, Task


def serve_tasks(channel: Channel, library: Library, datasets: dict[str, Dataset], arena: memoryview) -> None:
    # The front learns of a death when the channel closes, so no child of the user's code may hold it.
    os.register_at_fork(after_in_child=channel.socket.close)
    channel.send(Started(os.getpid()))
    with contextlib.suppress(EOFError):
        while True:
            for task in channel.receive():
                channel.send(_perform(task, library, datasets[task.dataset], arena[task.slab]))


def _perform(task: Task, library: Library, dataset: Dataset, slab: memoryview) -> Done:
    began, cpu = time.monotonic(), time.process_time()
    packed = np.array(task.keys, np.int64)
    keys = Keys(task.seed, task.epoch, packed >> INDEX_BITS, packed & INDEX_MASK, task.visit)
    if task.verdict:
        index = int(keys.indices[0])
        message = f"{task.dataset}: {dataset.source.name(index)} (index {index}) {task.verdict}"
        return Done([Failure(message, replaceable=False)])
    maker, memory, counts = dataset.makers[task.field], library.memory, library.counts
    generation = memory and memory.generation
    for cached in (True, False):
        counts.hits = counts.misses = counts.tile_hits = 0
        packer = Packer(slab)
        packer.pack(maker.make(keys, cached))
        if generation == (memory and memory.generation):  # Else the cache changed under the reads.
            break
    times = time.monotonic() - began, time.process_time() - cpu
    uses = counts.hits, counts.misses, counts.tile_hits
    return Done(packer.runs, packer.used, packer.size, *times, *uses, maker.holds(keys))
