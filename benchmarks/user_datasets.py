"""Datasets as people write them. Every loader gets the same object, and none of it knows of loader-server.

A library is imported where it is used, so that a run pays only for its own.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.data import CLASSES, caption, labelled
from benchmarks.workloads import MEAN, POLICY, SIZE, STD


def _classic() -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def pillow_v1(folder: Path) -> ImageFolder:
    return ImageFolder(folder, _classic())


def pillow_v2(folder: Path) -> ImageFolder:
    steps = [
        v2.RandomResizedCrop(SIZE),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
    return ImageFolder(folder, v2.Compose(steps))


def deit(folder: Path) -> ImageFolder:
    from timm.data import create_transform

    transform = create_transform(
        SIZE,
        is_training=True,
        color_jitter=0.3,
        auto_augment=POLICY,
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return ImageFolder(folder, transform)


def simclr(folder: Path) -> ImageFolder:
    view = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
            transforms.RandomGrayscale(p=0.2),
            transforms.RandomApply([transforms.GaussianBlur(23)], p=0.5),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )
    return ImageFolder(folder, lambda image: [view(image), view(image)])


class BytesInMemory(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.rows = [(path.read_bytes(), caption(path)) for path, _ in labelled(folder)]
        self.transform = _classic()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        jpeg, text = self.rows[index]
        return self.transform(Image.open(io.BytesIO(jpeg)).convert("RGB")), text


class Lmdb(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        import lmdb

        self.env = lmdb.open(str(folder), readonly=True, lock=False, readahead=False)
        self.length = self.env.stat()["entries"] // 2
        self.transform = _classic()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        with self.env.begin() as transaction:
            jpeg = transaction.get(b"image-%d" % index)
            text = transaction.get(b"caption-%d" % index).decode()
        return self.transform(Image.open(io.BytesIO(jpeg)).convert("RGB")), text


class PngAndMask(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.images = sorted(folder.glob("images/*"))
        self.masks = sorted(folder.glob("masks/*"))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = Image.open(self.images[index]).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC)
        mask = Image.open(self.masks[index]).resize((SIZE, SIZE), Image.Resampling.NEAREST)
        pixels = np.asarray(image, dtype=np.float32).transpose(2, 0, 1) / 255
        return {"image": torch.from_numpy(pixels), "mask": torch.from_numpy(np.array(mask)).long()}


class Albumentations(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        import albumentations as A
        import cv2
        from albumentations.pytorch import ToTensorV2

        cv2.setNumThreads(0)  # as Albumentations advises for a DataLoader's workers
        self.samples = labelled(folder)
        self.transform = A.Compose(
            [A.RandomResizedCrop((SIZE, SIZE)), A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()]
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        import cv2

        path, label = self.samples[index]
        image = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], label


class Rows(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.rows = np.load(folder / "rows.npy")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor(self.rows[index]), index % CLASSES


class Cifar(Dataset[Any]):
    """Works as torchvision's CIFAR10 does."""

    def __init__(self, folder: Path, transform: Any = None) -> None:
        self.pixels = np.load(folder / "pixels.npy")
        self.transform = transform or transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), index % CLASSES
