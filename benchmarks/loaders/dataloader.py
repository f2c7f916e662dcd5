"""PyTorch's DataLoader, stock and tuned: a worker a core, kept between epochs."""

import itertools

import torch
from torch.utils.data import DataLoader

from benchmarks import torch_datasets
from benchmarks.loaders import Epochs
from benchmarks.measurement import Job

VERSION = str(torch.__version__)


def epochs(job: Job, seed: int, address: str) -> Epochs:
    measurement = job.measurement
    build = torch_datasets.stock if measurement.loader == "stock" else torch_datasets.tuned
    return itertools.repeat(
        DataLoader(
            build(str(job.folder), measurement.workload),
            batch_size=measurement.work.batch_size,
            shuffle=measurement.work.shuffle,
            num_workers=job.cores,
            persistent_workers=True,
            generator=torch.Generator().manual_seed(seed),
        )
    )
