import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy
from torchmetrics import Accuracy

from tests.frameworks.jobs.common import (
    EPOCHS,
    STOP,
    logits_of,
    network,
    report,
    training_set,
    validation_set,
)


class Module(lightning.LightningModule):
    def __init__(self, address, batch_size=8):
        super().__init__()
        self.network, self.address, self.batch_size, self.seen = network(), address, batch_size, []
        self.accuracy = Accuracy("multiclass", num_classes=3)

    def train_dataloader(self):
        return training_set(self.address, self.batch_size)

    def val_dataloader(self):
        return validation_set(self.address, 32)

    def training_step(self, batch):
        images, labels, indices = batch
        self.seen.append((self.current_epoch, indices.tolist()))
        return cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        logits, labels = logits_of(self.network, batch[0]), batch[1]
        self.accuracy.update(logits, labels)
        self.log("accuracy", self.accuracy)
        # Lightning averages the ranks' sample counts, and would round a whole number down.
        self.log("loss", cross_entropy(logits, labels), sync_dist=True, batch_size=float(len(labels)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(module, callbacks=(), checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet,
        **options,
    )
    trainer.fit(module, ckpt_path=checkpoint)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {"seen": module.seen, "weights": module.network.state_dict(), "metrics": metrics}


def job(address, folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=-1)
    ranks = {"devices": 2, "strategy": "ddp"}
    return {
        "unbroken": fit(Module(address), [saver], **ranks),
        "resumed": fit(Module(address), checkpoint=folder / f"step={STOP}.ckpt", **ranks),
    }


if __name__ == "__main__":
    report(job)
