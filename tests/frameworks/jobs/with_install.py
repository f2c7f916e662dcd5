"""Lightning and Accelerate on ordinary DataLoaders, before and after `install`. The address is not used."""

import os

import lightning
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import loader_server
from tests.frameworks.jobs.common import BATCH, network, report


class Noise(Dataset):
    """A sample also says whether its worker is a child of the trainer, as torch's are."""

    def __init__(self):
        self.trainer = os.getpid()

    def __len__(self):
        return 36

    def __getitem__(self, index):
        return torch.rand(3, 32, 32), index, os.getppid() == self.trainer


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.seen = network(), []

    def training_step(self, batch):
        self.seen.append(batch)
        return cross_entropy(self.network(batch[0]), batch[1] % 3)

    def validation_step(self, batch):
        self.seen.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def with_lightning(kind):
    lightning.seed_everything(1, workers=True)
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    module, train = Module(), kind(Noise(), BATCH, shuffle=True, num_workers=2)
    trainer.fit(module, train, kind(Noise(), 18, num_workers=1, persistent_workers=True))
    return module.seen


def with_accelerate():
    torch.manual_seed(1)
    loader = Accelerator(cpu=True).prepare(DataLoader(Noise(), BATCH, shuffle=True, num_workers=2))
    return [*loader, *loader]


def job(address, folder):
    stock = {"lightning": with_lightning(DataLoader), "accelerate": with_accelerate()}
    subclass = with_lightning(loader_server.DataLoader)  # Lightning builds it again, to add a sampler.
    loader_server.install()
    return {
        "lightning": (stock["lightning"], with_lightning(DataLoader)),
        "accelerate": (stock["accelerate"], with_accelerate()),
        "lightning with the class": (stock["lightning"], subclass),
    }


if __name__ == "__main__":
    report(job)
