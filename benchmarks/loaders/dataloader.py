"""PyTorch's DataLoader, with a worker a core."""

import itertools
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks import torch_datasets
from benchmarks.bucketed import Bucketed
from benchmarks.loaders import Epochs
from benchmarks.measurement import Job

VERSION = str(torch.__version__)

_DATASETS = {"tuned": torch_datasets.tuned, "decoded": torch_datasets.decoded}


def arguments(job: Job, seed: int) -> dict[str, Any]:
    measurement = job.measurement
    workers = {"num_workers": job.cores, "persistent_workers": measurement.persistent}
    if measurement.work.buckets:
        dataset = Bucketed(job.folder, measurement.work, pillow=measurement.loader != "tuned")
        return {"dataset": dataset, "batch_sampler": dataset.batches(seed), **workers}
    build = _DATASETS.get(measurement.loader, torch_datasets.stock)
    return {
        "dataset": build(str(job.folder), measurement.workload),
        "batch_size": measurement.work.batch_size,
        "shuffle": measurement.work.shuffle,
        **workers,
        "collate_fn": torch_datasets.collate_objects if measurement.data == "yolo" else None,
        "generator": torch.Generator().manual_seed(seed),
    }


def epochs(job: Job, seed: int, address: str) -> Epochs:
    return itertools.repeat(DataLoader(**arguments(job, seed)))
