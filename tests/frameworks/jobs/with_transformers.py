from unittest.mock import patch

import torch
import transformers.trainer
from accelerate.utils import compare_versions
from packaging.version import Version
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

from loader_client import LoaderError
from loader_client.huggingface import RemoteTrainerMixin
from tests.frameworks.jobs.common import (
    EPOCHS,
    STOP,
    logits_of,
    network,
    report,
    training_set,
    validation_set,
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, pixel_values, labels):
        logits = logits_of(self.network, pixel_values)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


class RecordingTrainer(RemoteTrainerMixin, Trainer):
    def to_inputs(self, batch):
        if len(batch) == 3:
            images, labels, indices = batch
            self.seen.append((self.train_dataset.state_dict()["epoch"], indices.tolist()))
            batch = {"pixel_values": images, "labels": labels, "unused": indices}
        return super().to_inputs(batch)


class OlderTrainer(RecordingTrainer):
    """Resumes as Transformers does before 5.25, whose loop makes this call itself."""

    def get_resumed_dataloader(self, dataloader, num_batches):
        return transformers.trainer.skip_first_batches(dataloader, num_batches)


def as_on_4_51(_, operation, version):
    return compare_versions(Version("4.51.3"), operation, version)


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean()}


def trainer_for(address, folder, batch_size=8, kind=RecordingTrainer, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = TrainingArguments(
        folder, num_train_epochs=EPOCHS, learning_rate=0.003, eval_strategy="epoch", **quiet | options
    )
    trainer = kind(
        Model(),
        arguments,
        train_dataset=training_set(address, batch_size),
        eval_dataset=validation_set(address, 32),
        compute_metrics=accuracy,
    )
    trainer.seen = []
    return trainer


def fit(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    metrics = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    return {"seen": trainer.seen, "weights": trainer.model.network.state_dict(), "metrics": metrics}


def predict(trainer, dataset):
    output = trainer.predict(dataset)
    return torch.from_numpy(output.predictions), output.metrics["test_loss"]


def job(address, folder):
    checkpoint, trainer = folder / f"checkpoint-{STOP}", trainer_for(address, folder, save_steps=STOP)
    results = {"unbroken": fit(trainer), "resumed": fit(trainer_for(address, folder / "again"), checkpoint)}
    skip = transformers.trainer.skip_first_batches
    results["older"] = fit(trainer_for(address, folder / "older", kind=OlderTrainer), checkpoint)
    assert transformers.trainer.skip_first_batches is skip
    cuts = [(1, True), (8, True), (11, True), (8, False)]
    results["predicted"] = [predict(trainer, validation_set(address, *cut)) for cut in cuts]

    summed = {"gradient_accumulation_steps": 3, "save_steps": 4}
    results["accumulated"] = [
        fit(trainer_for(address, folder / "summed", **summed)),
        fit(trainer_for(address, folder / "summed-again", **summed), folder / "summed" / "checkpoint-4"),
    ]
    miscounting = trainer_for(address, folder / "miscounted", **summed)
    try:
        with patch("loader_client.huggingface.compare_versions", as_on_4_51):
            miscounting.train(str(folder / "summed" / "checkpoint-4"))
    except LoaderError as error:
        results["miscounted"] = str(error)
    try:
        fit(trainer_for(address, folder / "other", batch_size=4), checkpoint)
    except LoaderError as error:
        results["other batch size"] = str(error)
    return results


if __name__ == "__main__":
    report(job)
