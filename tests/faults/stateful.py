"""Datasets that rely, without knowing it, on the fresh workers that a DataLoader starts for each epoch."""

import os
import tempfile
import time

import numpy as np


class Halving:
    def __init__(self):
        self.values, self.epochs = np.full(64, 100.0), []

    def __len__(self):
        return 64

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __getitem__(self, index):
        self.values[index] /= 2
        return self.values[index], len(self.epochs), os.getpid()


class Records:
    def __init__(self):
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(bytes(range(200)))

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.001)
        return self.file.read(1)[0]


class Blobs:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return bytes(50_000), "x" * 50_000
