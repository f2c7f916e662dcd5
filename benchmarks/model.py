"""The small CNN of the training case."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.data import CLASSES


def training_step() -> Callable[[torch.Tensor, torch.Tensor], None]:
    """A function that takes one step of SGD on a batch of images and labels."""
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride in ((3, 16, 4, 4), (16, 32, 3, 2), (32, 64, 3, 2)):
        layers += [nn.Conv2d(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()

    return step
