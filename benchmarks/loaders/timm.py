"""timm's own loader, as its training script makes it for DeiT. Repeats would not change its cost for a sample."""

import itertools

import timm
import torch
from timm.data import ImageDataset, create_loader

from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.workloads import POLICY

VERSION = timm.__version__


def epochs(job: Job, seed: int, address: str) -> Epochs:
    torch.manual_seed(seed)
    loader = create_loader(
        ImageDataset(str(job.folder)),
        job.measurement.work.shape,
        job.measurement.work.batch_size,
        is_training=True,
        auto_augment=POLICY,
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        num_workers=job.cores,
        use_prefetcher=job.measurement.loader == "timm-prefetcher",
        device=torch.device("cpu"),
    )
    return itertools.repeat(loader)
