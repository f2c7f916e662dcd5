"""Progressive resizing: small images first, and larger ones with stronger augmentation later.

python examples/progressive.py photos/train
"""

import sys
from pathlib import Path

import torch
from torch import nn

import loader_server
from loader_client import RemoteDataset


def train(folder: Path, sizes: list[int]) -> None:
    dataset = {
        "source": {"type": "image_folder", "root": folder},
        "params": {"size": 224, "magnitude": 9},
        "transforms": [
            {"RandomResizedCrop": {"size": {"param": "size"}}},
            {"RandAugment": {"magnitude": {"param": "magnitude"}}},
            "ToTensor",
        ],
    }
    with (
        loader_server.start({"datasets": {"train": dataset}}) as server,
        RemoteDataset(server.address, batch_size=32, shuffle=True) as batches,
    ):
        features = [nn.Conv2d(3, 16, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
        model = nn.Sequential(*features, nn.Linear(64, len(batches.classes)))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for epoch, size in enumerate(sizes):
            batches.set_params(size=size, magnitude=5 + 2 * epoch)
            for images, labels in batches:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            (height, width), decoded = images.shape[2:], server.status()["cache"]["misses"]
            print(
                f"epoch {epoch}: {height} x {width}, loss {loss.item():.3f}, {decoded} images decoded so far"
            )


if __name__ == "__main__":
    train(Path(sys.argv[1]), [128, 160, 192, 224])
