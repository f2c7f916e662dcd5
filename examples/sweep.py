"""A learning-rate sweep. The runs have one seed, so the server computes each sample once for all of them.

loader-server run --config data.yaml -- python examples/sweep.py data.yaml
"""

import argparse
import multiprocessing

import torch
from torch import nn

from loader_client import RemoteDataset

RATES = [0.003, 0.01, 0.03]


def train(batches: RemoteDataset, rate: float, epochs: int) -> str:
    torch.set_num_threads(1)
    features = [nn.Conv2d(3, 16, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    model = nn.Sequential(*features, nn.Linear(64, len(batches.classes)))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for images, labels in batches:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    stats = batches.stats()
    return f"lr {rate}: loss {loss.item():.3f}, {stats['samples']} samples, {stats['shared']} made for another run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="the config file, or an address")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    # The dataset pickles as plain data, and each process connects by itself.
    batches = RemoteDataset(options.server, "train", batch_size=32, shuffle=True, seed=0)
    batches.set_epoch(0)
    with multiprocessing.Pool(len(RATES)) as pool:
        print(*pool.starmap(train, [(batches, rate, options.epochs) for rate in RATES]), sep="\n")


if __name__ == "__main__":
    main()
