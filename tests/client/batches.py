"""Samples through the wire format without a server, and a strict comparison of what arrives."""

import dataclasses
import enum
from collections.abc import Mapping

import numpy as np
import torch

from loader_client.deliver.collate import Collator
from loader_client.deliver.placement import Placement
from loader_protocol.codec import decode, encode
from loader_protocol.messages import Batch
from loader_protocol.samples import Run
from loader_server.pipeline.flatten import flatten
from loader_server.pipeline.packing import Packer


def received(packed):
    """A worker's runs as a client gets them."""
    runs = [
        Run(
            run.samples,
            run.layout,
            [memoryview(b"" if isinstance(a, slice) else a) for a in run.arrays],
            run.values,
        )
        for run in packed
    ]
    return decode(encode(Batch(1, runs))).runs


def sent(samples):
    packer = Packer(memoryview(bytearray()))
    packer.pack(map(flatten, samples))
    return received(packer.runs)


def collator(device="cpu", pin_memory=False, channels_last=False, collate_fn=None, with_index=False):
    return Collator(
        "train", Placement(torch.device(device), pin_memory, channels_last), collate_fn, with_index
    )


def prepare(collator, runs):
    return collator(runs, np.arange(sum(run.count for run in runs)))


def deliver(samples, **options):
    return prepare(collator(**options), sent(samples))()


def contents(value, tensor=lambda tensor: (tensor.dtype, tensor.shape, tensor.cpu().tolist())):
    """Plain data that is equal for two batches only if their class names, metadata and values are."""
    if isinstance(value, torch.Tensor):
        parts = vars(value), tensor(value)
    elif isinstance(value, np.ndarray):
        parts = value.dtype, value.shape, value.tolist()
    elif isinstance(value, enum.Enum):
        parts = value.name, value.value
    elif isinstance(value, Mapping):
        parts = [(key, contents(item, tensor)) for key, item in value.items()]
        parts.append(getattr(value, "default_factory", None))
    elif isinstance(value, list | tuple):
        parts = getattr(value, "_fields", None), [contents(item, tensor) for item in value]
    elif dataclasses.is_dataclass(value):
        parts = [(f.name, contents(getattr(value, f.name), tensor)) for f in dataclasses.fields(value)]
    else:
        parts = contents(vars(value), tensor) if hasattr(value, "__dict__") else value
    return type(value).__name__, parts


def tensors_of(batch):
    found = []
    contents(batch, found.append)
    return found
