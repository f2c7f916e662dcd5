"""A learning-rate sweep in which each model has a `RemoteDataset` of its own."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loader_client import RemoteDataset
from loader_server.errors import ServerError

_RATES = (0.001, 0.003, 0.01)
_BATCH = 32
_MOST_IMAGES = 1200
"""Of a larger folder only so many are used, which keeps the demo short."""


def demo_config(root: Path) -> dict[str, Any]:
    transforms = [
        {"Resize": {"size": 64}},
        {"RandomResizedCrop": {"size": 32, "scale": [0.6, 1.0]}},
        "RandomHorizontalFlip",
        {"Normalize": {"mean": 0.5, "std": 0.25}},
    ]
    source = {"type": "image_folder", "root": root.absolute()}
    return {"datasets": {"train": {"source": source, "transforms": transforms, "on_error": "replace"}}}


@dataclass
class Trial:
    rate: float
    batches: RemoteDataset
    model: nn.Module
    losses: list[float] = field(default_factory=list)

    def train(self, steps: int, stop: threading.Event) -> None:
        optimizer = torch.optim.Adam(self.model.parameters(), self.rate)
        self.batches.set_epoch(0)  # Every model starts there, on purpose.
        epochs = itertools.chain.from_iterable(itertools.repeat(self.batches))
        with self.batches:
            for images, labels in itertools.islice(epochs, steps):
                loss = nn.functional.cross_entropy(self.model(images), labels)
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                self.losses.append(loss.item())
                if stop.is_set():
                    return


def make_trials(address: str, root: Path) -> list[Trial]:
    with RemoteDataset(address, batch_size=_BATCH) as whole:
        classes, size = len(whole.classes), len(whole.dataset)
    if classes < 2:
        raise ServerError(f"{root} needs a subfolder for each of two or more classes, such as cat/ and dog/.")
    torch.manual_seed(0)
    indices = torch.randperm(size)[:_MOST_IMAGES].tolist()
    return [
        Trial(rate, RemoteDataset(address, batch_size=_BATCH, shuffle=True, indices=indices), _model(classes))
        for rate in _RATES
    ]


def train_together(trials: list[Trial], steps: int, show: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    stop = threading.Event()
    with ThreadPoolExecutor(len(trials)) as threads:
        running = [threads.submit(trial.train, steps, stop) for trial in trials]
        try:
            while wait(running, timeout=0.1).not_done:
                show()
        finally:
            stop.set()
    show()
    for future in running:
        future.result()


def _model(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
