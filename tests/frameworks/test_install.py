"""With `install()` and no other change, the loaders that libraries make give the batches that they gave before."""

import random

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

import loader_server
from loader_server.dataloader.totals import Totals
from tests.frameworks.jobs.common import network
from tests.kit import MEAN, ROOT, STD, torchrun

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("frameworks")]

AUGMENT = transforms.Compose(
    [transforms.RandomResizedCrop(32), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
)


@pytest.fixture
def compare(monkeypatch):
    """Runs a function that gives tensors without and with `install`, and gives what the cache answered."""
    made = []
    monkeypatch.setattr("loader_server.dataloader.loader.Totals", lambda: made.append(Totals()) or made[-1])

    def seeded(run):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return run()

    def both(run):
        stock = seeded(run)
        loader_server.install(optimize="exact", cache={"memory": "33MB"})
        torch.testing.assert_close(seeded(run), stock, rtol=0, atol=0)
        assert stock
        return sum(totals.stats()["cache_hits"] for totals in made)

    return both


def test_lightning_and_accelerate_on_two_ranks(tmp_path):
    torchrun("-m", "tests.frameworks.jobs.with_install", "", tmp_path, cwd=ROOT)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    for name in ranks[0]:
        for stock, ours in (rank[name] for rank in ranks):
            torch.testing.assert_close([batch[:2] for batch in ours], [batch[:2] for batch in stock])
            assert all(batch[2].all() for batch in stock) and not any(batch[2].any() for batch in ours)
        assert {index for rank in ranks for batch in rank[name][1] for index in batch[1].tolist()} == {
            *range(36)
        }


@pytest.mark.parametrize("options", [{}, {"use_multi_epochs_loader": True, "use_prefetcher": False}])
def test_timms_create_loader(compare, photos, options):
    from timm.data import create_loader

    def run():
        recipe = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}
        loader = create_loader(
            ImageFolder(photos), 32, 20, num_workers=2, device=torch.device("cpu"), **recipe, **options
        )
        return [list(batch) for _ in range(2) for batch in loader]

    assert compare(run) > 80


def test_the_hugging_face_trainer_on_datasets_with_a_transform(compare, photos, tmp_path):
    import datasets
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, pixels, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.network(pixels), labels)}

    def transform(rows):
        return {"pixels": [AUGMENT(image.convert("RGB")) for image in rows["image"]], "labels": rows["label"]}

    files = [{"bytes": path.read_bytes(), "path": None} for path in sorted(photos.glob("*/*"))]
    table = datasets.Dataset.from_dict({"image": files, "label": [number % 3 for number in range(100)]})
    table = table.cast_column("image", datasets.Image()).with_transform(transform)

    def run():
        options = {"use_cpu": True, "remove_unused_columns": False, "save_strategy": "no", "report_to": []}
        arguments = TrainingArguments(str(tmp_path), num_train_epochs=2, dataloader_num_workers=2, **options)
        trainer = Trainer(Model(), arguments, train_dataset=table)
        trainer.train()
        return trainer.model.state_dict()

    assert compare(run) > 80


def test_a_webdataset_pipeline(compare, photos, tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=25, verbose=0) as shards:
        for number, path in enumerate(sorted(photos.glob("*/*"))):
            shards.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": number})

    def run():
        samples = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False).decode("pil")
        batches = samples.to_tuple("jpg", "cls").map_tuple(AUGMENT).batched(10)
        loader = webdataset.WebLoader(batches, batch_size=None, num_workers=2).unbatched().batched(16)
        return [[images, torch.as_tensor(labels)] for _ in range(2) for images, labels in loader]

    assert compare(run) > 80
