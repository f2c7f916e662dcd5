"""`loader_server.DataLoader`, with the Dataset and the arguments that the stock one gets."""

import itertools

from benchmarks.loaders import Epochs, dataloader, ours
from benchmarks.measurement import Job
from loader_server import DataLoader

VERSION = ours.VERSION


def epochs(job: Job, seed: int, address: str) -> Epochs:
    return itertools.repeat(DataLoader(**dataloader.arguments(job, seed), cache=ours.cache(job)))
