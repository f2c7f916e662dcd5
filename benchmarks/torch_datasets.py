"""Each workload as the map-style Dataset that a torchvision user would write."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks.data import CLASSES
from benchmarks.workloads import WORKLOADS, TransformConfig

Transform = Callable[..., Any]


def stock(folder: str, workload: str) -> Dataset[Any]:
    """Pillow images through the classic transforms, which cost less a call than v2's."""
    work = WORKLOADS[workload]
    if work.data == "segmentation":
        return _Segmentation(Path(folder), v2.Compose(_build(work.transforms, v2)))
    transform = _from_pillow(work.transforms)
    if work.data == "small":
        return _InMemory(Path(folder), transform)
    dataset: Dataset[Any] = ImageFolder(folder, transform)
    return dataset


def tuned(folder: str, workload: str) -> Dataset[Any]:
    """uint8 tensors from `decode_image` through v2, as torchvision's guide to speed advises."""
    transforms = _build(WORKLOADS[workload].transforms, v2)
    if isinstance(transforms[-1], v2.Normalize):
        transforms[-1].inplace = True
        transforms.insert(-1, v2.ToDtype(torch.float32, scale=True))
    dataset: Dataset[Any] = ImageFolder(
        folder, v2.Compose(transforms), loader=lambda path: decode_image(path, ImageReadMode.RGB)
    )
    return dataset


def _build(transforms: list[TransformConfig], library: Any) -> list[Any]:
    built = []
    for entry in transforms:
        ((name, arguments),) = entry.items()
        if "transforms" in arguments:
            arguments = {**arguments, "transforms": _build(arguments["transforms"], library)}
        built.append(getattr(library, name)(**arguments))
    return built


def _from_pillow(transforms: list[TransformConfig]) -> Transform:
    if views := transforms[0].get("Views"):
        view = _from_pillow(views["transforms"])
        return lambda image: [view(image) for _ in range(views["count"])]
    built = _build(transforms, v1)
    normalize = next((i for i, entry in enumerate(transforms) if "Normalize" in entry), None)
    if normalize is None:
        built.append(v1.PILToTensor())
    else:
        built.insert(normalize, v1.ToTensor())
    transform: Transform = v1.Compose(built)
    return transform


class _InMemory(Dataset[Any]):
    """Works as torchvision's CIFAR10 does."""

    def __init__(self, folder: Path, transform: Transform) -> None:
        self.pixels = np.load(folder / "pixels.npy")
        self.transform = transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), index % CLASSES


class _Segmentation(Dataset[Any]):
    def __init__(self, folder: Path, transform: Transform) -> None:
        self.images = sorted(folder.glob("images/*"))
        self.masks = sorted(folder.glob("masks/*"))
        self.transform = transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Pillow always resizes a palette image by nearest sampling.
        image, mask = self.transform(
            Image.open(self.images[index]).convert("RGB"), Image.open(self.masks[index])
        )
        return v2.functional.pil_to_tensor(image), v2.functional.pil_to_tensor(mask)[0].long()
