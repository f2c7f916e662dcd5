"""Aspect-ratio buckets as a Dataset and a batch sampler for torch's DataLoader."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks.data import labelled
from benchmarks.workloads import MEAN, STD, Workload


class Bucketed(Dataset[Any]):
    """The sizes are read beforehand."""

    def __init__(self, folder: Path, work: Workload, pillow: bool) -> None:
        self.samples, self.work, self.pillow = labelled(folder), work, pillow
        self.bucket_of = [self._nearest(path) for path, _ in self.samples]
        floats = [
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
        ]
        self.rest = {
            size: v2.Compose([v2.RandomCrop(size), v2.RandomHorizontalFlip(), *floats])
            for size in work.buckets
        }

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        (path, label), bucket = self.samples[index], self.bucket_of[index]
        image = Image.open(path).convert("RGB") if self.pillow else decode_image(str(path), ImageReadMode.RGB)
        size = v2.functional.get_size(image)
        scale = max(wanted / side for wanted, side in zip(bucket, size, strict=True))
        return self.rest[bucket](v2.functional.resize(image, [round(side * scale) for side in size])), label

    def batches(self, seed: int) -> "_Batches":
        return _Batches(self.bucket_of, self.work.batch_size, random.Random(seed))

    def _nearest(self, path: Path) -> tuple[int, int]:
        with Image.open(path) as image:
            ratio = image.height / image.width
        return min(self.work.buckets, key=lambda size: abs(math.log(size[0] / size[1] / ratio)))


@dataclass
class _Batches:
    bucket_of: list[tuple[int, int]]
    batch_size: int
    generator: random.Random

    def __iter__(self) -> Iterator[list[int]]:
        filling: dict[tuple[int, int], list[int]] = {}
        for index in self.generator.sample(range(len(self.bucket_of)), len(self.bucket_of)):
            filling.setdefault(bucket := self.bucket_of[index], []).append(index)
            if len(filling[bucket]) == self.batch_size:
                yield filling.pop(bucket)
        yield from filling.values()
