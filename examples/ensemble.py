"""An ensemble on a Pool(3). Each member has a seed of its own; they share the decoded images.

A Pool's workers may have no children, so a DataLoader with workers cannot run in one. A RemoteDataset can.

    loader-server run --config data.yaml -- python examples/ensemble.py data.yaml
"""

import argparse
import functools
import multiprocessing

import numpy as np
import torch
from torch import nn

from loader_client import RemoteDataset


def member(server: str, epochs: int, seed: int) -> np.ndarray:
    """Train one model, and give its class probabilities for the validation split."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    with RemoteDataset(server, "train", batch_size=32, shuffle=True, seed=seed) as train:
        # Models are built here, in the child: sending one would cost a file descriptor for each tensor.
        model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, len(train.classes)))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(epochs):
            for images, labels in train:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
    with RemoteDataset(server, "val", batch_size=64) as val, torch.no_grad():
        return torch.cat([model(images).softmax(1) for images, _ in val]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="a config file with train and val, or an address")
    parser.add_argument("--members", type=int, default=15)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    with multiprocessing.Pool(3) as pool:
        votes = pool.map(functools.partial(member, options.server, options.epochs), range(options.members))
    with RemoteDataset(options.server, "val", batch_size=1) as val:
        truth = np.array(val.targets)
    for seed, vote in enumerate(votes):
        print(f"seed {seed}: accuracy {np.mean(vote.argmax(1) == truth):.1%}")
    print(f"ensemble of {len(votes)}: accuracy {np.mean(np.mean(votes, 0).argmax(1) == truth):.1%}")


if __name__ == "__main__":
    main()
