"""Datasets as users write them. Both the server and the tests build them."""

import random
import time
from collections import OrderedDict, namedtuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

Pair = namedtuple("Pair", "left right")

LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3,
    "bool": lambda i: i % 2 == 0,
    "str": lambda i: f"é{i}",
    "bytes": lambda i: bytes([i]),
    "numpy scalars": lambda i: (np.float32(i), np.int16(i), np.bool_(i), np.float64(i), np.str_(i)),
    "arrays": lambda i: [np.full((2, 3), i, kind) for kind in ("u1", "i4", "f2", "f8", "?", "c8", "u2")],
    "odd arrays": lambda i: (np.array(i), np.zeros((0, 4)), np.arange(i, i + 6).reshape(2, 3).T),
    "tensors": lambda i: [
        torch.full((2, 1), i).to(kind) for kind in (torch.bfloat16, torch.bool, torch.half)
    ],
    "odd tensors": lambda i: (torch.tensor(i), torch.zeros(0, 4), (torch.arange(6.0).view(2, 3) + i).T),
    "tv_tensors": lambda i: tv_tensors.Mask(torch.full((2, 2), i)),
    "named tuple": lambda i: Pair(i, Pair("a", [1.5, i])),
    "dicts": lambda i: OrderedDict(b={1: i, 2: [i, (i, "x")]}, a=np.ones(2)),
    "empty": lambda i: ((), [], {}, i),
}


class Made:
    def __init__(self, make, size=8):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def leaves():
    return Made(lambda index: {name: make(index) for name, make in LEAVES.items()})


def masks():
    def make(index):
        mask = Image.new("P", (5, 4), index)
        mask.putpalette([200, 100, 50] * 256)
        return Image.new("RGB", (5, 4), (index, 1, 2)), mask

    return Made(make)


def stereo():
    def make(index):
        left, right = (Image.new("RGB", (6, 4), (index, side, 0)) for side in (0, 1))
        disparity = Image.new("F", (6, 4), index + 0.25)
        depth = Image.new("I;16", (6, 4), 40_000)
        return {"left": left, "right": right, "disparity": disparity, "depth": depth, "pad": (index, 2),
                "name": f"{index}.png", "note": None}  # fmt: skip

    return Made(make)


def ragged():
    return Made(lambda index: (torch.ones(index, 4), {"ids": list(range(index))}))


def augmented():
    old = transforms.Compose(
        [transforms.RandomResizedCrop(4), transforms.ToTensor(), lambda x: x + random.random()]
    )
    new = v2.Compose([v2.RandomCrop(4), v2.ColorJitter(0.5), v2.PILToTensor()])
    image = Image.fromarray(np.random.randint(0, 256, (16, 16, 3), np.uint8))
    whole = Made(lambda index: (old(image), new(image), np.random.rand(), index), 40)
    return torch.utils.data.random_split(whole, [24, 16])[0]


def failing():
    return Made(lambda index: 1 / (index - 3))


class Careless:
    """Keeps a file open from its build, and returns one buffer again and again."""

    def __init__(self, path):
        self.file, self.buffer = open(path, "rb", buffering=0), torch.zeros(2, dtype=torch.int64)  # noqa: SIM115

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.001)
        return self.buffer.fill_(self.file.read(1)[0]), self.buffer
