import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from loader_client import LoaderError
from tests.frameworks.jobs.common import (
    EPOCHS,
    STOP,
    logits_of,
    network,
    report,
    training_set,
    validation_set,
)


def fit(address, folder, resume):
    accelerator = Accelerator(cpu=True)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model, optimizer, train = accelerator.prepare(model, optimizer, training_set(address))
    accelerator.register_for_checkpointing(train)
    if resume:
        accelerator.load_state(folder / "checkpoint")
    seen = []
    for epoch in range(train.state_dict()["epoch"], EPOCHS):
        train.set_epoch(epoch)
        for images, labels, indices in train:
            accelerator.backward(cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
            seen.append((epoch, indices.tolist()))
            if len(seen) == STOP and not resume:
                accelerator.save_state(folder / "checkpoint")
    model = accelerator.unwrap_model(model)
    return {"seen": seen, "weights": model.state_dict(), "metrics": score(accelerator, model, address)}


@torch.no_grad()
def score(accelerator, model, address):
    val, sums = validation_set(address), torch.zeros(2)
    for images, labels in val:
        logits = logits_of(model, images)
        sums += torch.stack(
            [cross_entropy(logits, labels, reduction="sum"), (logits.argmax(1) == labels).sum()]
        )
    loss, accuracy = (accelerator.reduce(sums, "sum") / len(val.dataset)).tolist()
    return {"loss": loss, "accuracy": accuracy}


def wrapped(address, batch_size, dispatch):
    loader = DataLoader(training_set(address), batch_size=batch_size)
    try:
        next(iter(prepare_data_loader(loader, "cpu", put_on_device=True, dispatch_batches=dispatch)))
    except LoaderError as error:
        return str(error)
    return "no error"


def job(address, folder):
    return {
        "unbroken": fit(address, folder, resume=False),
        "resumed": fit(address, folder, resume=True),
        "wrapped": [wrapped(address, *how) for how in [(None, None), (1, None), (1, False)]],
    }


if __name__ == "__main__":
    report(job)
