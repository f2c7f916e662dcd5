"""Each workload as the map-style Dataset that a torchvision user would write."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks import user_datasets
from benchmarks.data import labelled
from benchmarks.workloads import WORKLOADS, TransformConfig

Transform = Callable[..., Any]


def stock(folder: str, workload: str) -> Dataset[Any]:
    """A user's own, or Pillow images through the classic transforms, which cost less a call than v2's."""
    work = WORKLOADS[workload]
    if work.code:
        return getattr(user_datasets, work.code)(Path(folder))
    if work.data == "yolo":
        return _Yolo(Path(folder), workload, pillow=True)
    transform = _from_pillow(work.transforms)
    if work.data == "small":
        return user_datasets.Cifar(Path(folder), transform)
    dataset: Dataset[Any] = ImageFolder(folder, transform)
    return dataset


def tuned(folder: str, workload: str) -> Dataset[Any]:
    """uint8 tensors from `decode_image` through v2, as torchvision's guide to speed advises."""
    if WORKLOADS[workload].data == "yolo":
        return _Yolo(Path(folder), workload, pillow=False)
    if WORKLOADS[workload].data == "png":
        return _Segmentation(Path(folder), _from_tensors(workload))
    return ImageFolder(folder, _from_tensors(workload), loader=_decode)


def decoded(folder: str, workload: str) -> Dataset[Any]:
    """The tuned Dataset with every image decoded beforehand, in memory that forked workers share."""
    paths = [str(path) for path, _ in labelled(Path(folder))]
    with ThreadPoolExecutor() as pool:
        images = dict(zip(paths, pool.map(_decode, paths), strict=True))
    return ImageFolder(folder, _from_tensors(workload), loader=images.__getitem__)


def pillow_transform(workload: str) -> Transform:
    return _from_pillow(WORKLOADS[workload].transforms)


def collate_objects(samples: list[tuple[Any, Any]]) -> tuple[torch.Tensor, list[Any]]:
    """Stacked images cost a DataLoader less than a list of them. Targets differ in length."""
    images, targets = zip(*samples, strict=True)
    return default_collate(list(images)), list(targets)


def _decode(path: str) -> torch.Tensor:
    return decode_image(path, ImageReadMode.RGB)


def _from_tensors(workload: str) -> Transform:
    transforms = _build(WORKLOADS[workload].transforms, v2)
    if isinstance(transforms[-1], v2.Normalize):
        transforms[-1].inplace = True
        transforms.insert(-1, v2.ToDtype(torch.float32, scale=True))
    return v2.Compose(transforms)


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


class _Segmentation(Dataset[Any]):
    def __init__(self, folder: Path, transform: Transform) -> None:
        self.images = sorted(folder.glob("images/*"))
        self.masks = sorted(folder.glob("masks/*"))
        self.transform = transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        mask = tv_tensors.Mask(decode_image(str(self.masks[index])))
        image, mask = self.transform(tv_tensors.Image(_decode(str(self.images[index]))), mask)
        return image.as_subclass(torch.Tensor), mask[0].long()


class _Yolo(Dataset[Any]):
    """The labels are parsed beforehand, and travel as arrays, which spares a shared memory segment for each."""

    def __init__(self, folder: Path, workload: str, pillow: bool) -> None:
        self.images = sorted(folder.glob("images/*"))
        self.rows = [np.loadtxt(path, np.float32, ndmin=2) for path in sorted(folder.glob("labels/*"))]
        self.transform, self.pillow = _from_tensors(workload), pillow

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, Any]]:
        path, rows = self.images[index], self.rows[index]
        image = Image.open(path).convert("RGB") if self.pillow else tv_tensors.Image(_decode(str(path)))
        height, width = v2.functional.get_size(image)
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
        corners *= width, height, width, height
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        image, boxes = self.transform(image, boxes)
        pixels = v2.functional.pil_to_tensor(image) if self.pillow else image.as_subclass(torch.Tensor)
        return pixels, {"boxes": boxes.numpy(), "labels": rows[:, 0].astype(np.int64) + 1}
