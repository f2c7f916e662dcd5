"""What every framework's job trains, and how it reports. A job is run as `JOB ADDRESS FOLDER` on each rank."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from loader_client import RemoteDataset

EPOCHS = 3
BATCH = 8
"""With 100 samples on 2 ranks, that makes 7 steps, of which the last is short."""
STOP = 10
"""The step of the checkpoint, in the middle of the second epoch."""
SCORED = range(3, 70)
"""An odd number, so that the ranks' parts differ."""


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))


def training_set(address, batch_size=BATCH):
    return RemoteDataset(address, "float", batch_size=batch_size, shuffle=True, with_index=True)


def validation_set(address, batch_size=BATCH, shard=True):
    return RemoteDataset(address, "val", batch_size=batch_size, shard=shard, indices=SCORED)


def logits_of(model, images):
    return model(images if images.is_floating_point() else images / 255)


def report(job):
    address, folder = sys.argv[1], Path(sys.argv[2])
    torch.save(job(address, folder), folder / f"rank{os.environ['RANK']}.pt")
