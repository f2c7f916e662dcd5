"""Datasets for the DataLoader's tests, and a way to compare batches."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Noisy(Dataset):
    """Each sample shows its worker, what `worker_init_fn` did, and all three generators."""

    mark = 0

    def __init__(self, size=20, width=3):
        self.size, self.width = size, width

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        info = get_worker_info()
        worker = (info.id, info.num_workers, info.seed) if info else ()
        return {
            "index": index,
            "worker": worker,
            "mark": self.mark,
            "draws": draws(),
            "x": torch.rand(self.width),
        }


class Together(Noisy):
    def __getitems__(self, indices):
        return [{**self[index], "among": len(indices)} for index in indices]


class Stream(IterableDataset):
    """Shards of unequal lengths."""

    mark = 0

    def __init__(self, size=20):
        self.size = size

    def __iter__(self):
        info = get_worker_info()
        for index in range(self.size // (1 + info.id) if info else self.size):
            yield {"index": index, "worker": info.id if info else -1, "mark": self.mark, "draws": draws()}


class Calls(Dataset):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def die_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def mark_worker(number):
    get_worker_info().dataset.mark = 10 + number + random.random()


def plain(value):
    """Comparable with ==, types included."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return value


def server_of(batches):
    return psutil.Process(batches._connection._server._process.pid)
