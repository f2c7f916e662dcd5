"""SPDL's pipeline, with a thread a core over the tuned DataLoader's Dataset.

Its own `spdl.io` decodes through FFmpeg, which is slower on JPEGs and has another filter.
"""

import itertools
import random
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder

from benchmarks import torch_datasets
from benchmarks.loaders import Epochs
from benchmarks.measurement import Job

VERSION = version("spdl")


def epochs(job: Job, seed: int, address: str) -> Epochs:
    torch.set_num_threads(1)  # the pipeline's threads take the cores
    torch.manual_seed(seed)
    shuffler = random.Random(seed)
    dataset: Any = torch_datasets.tuned(str(job.folder), job.measurement.workload)
    size = job.measurement.work.batch_size
    starts = range(0, len(dataset), size)

    def batches() -> Iterator[list[int]]:
        while True:
            order = shuffler.sample(range(len(dataset)), len(dataset))
            yield from (order[start : start + size] for start in starts)

    def load(indices: list[int]) -> Any:
        return torch.utils.data.default_collate([dataset[index] for index in indices])

    # A task a batch costs the event loop far less than a task an image.
    pipeline = (
        PipelineBuilder()
        .add_source(batches())
        .pipe(load, concurrency=job.cores)
        .add_sink(2 * job.cores)
        .build(num_threads=job.cores, max_failures=0)
    )
    with pipeline.auto_stop():
        stream = iter(pipeline)
        while True:
            yield itertools.islice(stream, len(starts))
