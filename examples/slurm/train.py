"""A small DDP run for torchrun. Its arguments are the config file, or the servers' addresses."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from loader_client import RemoteDataset

cuda = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
if cuda:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if cuda else "gloo")

server = sys.argv[1:] if "://" in sys.argv[1] else sys.argv[1]
train = RemoteDataset(server, "train", batch_size=32, shuffle=True, device=device)
layers = (
    nn.Conv2d(3, 16, 8, 8),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, len(train.classes)),
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(2):
    seen = torch.zeros(1, dtype=torch.int64, device=device)
    for images, labels in train:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += len(labels)
    dist.all_reduce(seen)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: {seen.item()} images on {dist.get_world_size()} ranks, loss {loss.item():.3f}")
dist.destroy_process_group()
