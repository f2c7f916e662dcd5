"""DistributedDataParallel on the CPU, with exact validation and a checkpoint that it resumes from.

    loader-server run --config data.yaml -- \\
        torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp.py data.yaml

For GPUs, use the "nccl" backend, and give the model and both datasets this rank's device.
"""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn

from loader_client import RemoteDataset


@torch.no_grad()
def validate(model: nn.Module, val: RemoteDataset) -> list[int]:
    """How many samples the model gets right, and how many there are. No sample is padded or counted twice."""
    counts = torch.zeros(2, dtype=torch.int64)
    for images, labels in val:
        counts += torch.tensor([(model(images).argmax(1) == labels).sum(), len(labels)])
    distributed.all_reduce(counts)
    return counts.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="a config file with train and val, or an address")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    train = RemoteDataset(options.server, "train", batch_size=16, shuffle=True)  # No DistributedSampler.
    val = RemoteDataset(options.server, "val", batch_size=64, shard=True)
    layers = [nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(8, len(train.classes))))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)

    saved = {"model": model, "optimizer": optimizer, "data": train}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint).items():
            saved[name].load_state_dict(state)

    place = train.state_dict()
    for epoch in range(place["epoch"] + place["complete"], options.epochs):
        train.set_epoch(epoch)
        for images, labels in train:  # A checkpoint saved inside this loop would resume at the next batch.
            model.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        right, total = validate(model.module, val)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: {right} of {total} right")
            partial = options.checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in saved.items()}, partial)
            partial.replace(options.checkpoint)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
