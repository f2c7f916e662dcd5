"""WebDataset's usual pipeline over captioned shards, in a DataLoader with a worker a core."""

import itertools
from importlib.metadata import version

import webdataset
from torch.utils.data import DataLoader

from benchmarks.loaders import Epochs
from benchmarks.measurement import Job
from benchmarks.torch_datasets import pillow_transform

VERSION = version("webdataset")


def epochs(job: Job, seed: int, address: str) -> Epochs:
    shards = sorted(map(str, job.folder.glob("*.tar")))
    samples = (
        webdataset.WebDataset(shards, shardshuffle=len(shards), seed=seed, empty_check=False)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "txt")
        .map_tuple(pillow_transform(job.measurement.workload), str)
    )
    batch_size = job.measurement.work.batch_size
    return itertools.repeat(DataLoader(samples, batch_size, num_workers=job.cores, persistent_workers=True))
