"""Trains a small denoiser on batches of like aspect ratio, as diffusion models are trained.

python examples/buckets.py photos/train
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import loader_server
from loader_client import RemoteDataset


def train(folder: Path, side: int) -> None:
    buckets = [(side + step * side // 4, side - step * side // 4) for step in (-1, 0, 1)]
    dataset = {
        "source": {"type": "image_folder", "root": folder},
        "params": {"size": side},
        "transforms": [
            {"ResizeToCover": {"size": {"param": "size"}}},
            {"RandomCrop": {"size": {"param": "size"}}},
            {"Normalize": {"mean": 0.5, "std": 0.5}},
        ],
    }
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    seen = Counter()
    with (
        loader_server.start({"datasets": {"train": dataset}}) as server,
        RemoteDataset(server.address, batch_size=4, shuffle=True, buckets=buckets) as batches,
    ):
        for images, _ in batches:
            noise = torch.randn_like(images)
            loss = nn.functional.mse_loss(model(images + noise), noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen[images.shape[2:]] += len(images)
    for (height, width), count in seen.items():
        print(f"{height} x {width}: {count} images")
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    train(Path(sys.argv[1]), side=512)
