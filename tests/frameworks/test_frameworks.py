"""Each framework trains on two ranks, once unbroken and once from a checkpoint in mid-epoch."""

import functools
import importlib
import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, RandomSampler

from loader_client import LoaderError, RemoteDataset
from tests.frameworks.jobs.common import EPOCHS, SCORED, STOP, logits_of, network, validation_set
from tests.kit import ROOT, torchrun

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("frameworks")]
each_framework = pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    """`results(framework)` is what each rank of its job reported. A job runs once, even if it fails."""

    @functools.cache
    def of(framework):
        folder = tmp_path_factory.getbasetemp() / f"job-{framework}"
        assert not folder.exists(), "this job failed in an earlier test"
        folder.mkdir()
        torchrun("-m", f"tests.frameworks.jobs.with_{framework}", server.address, folder, cwd=ROOT)
        return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]

    return of


def same_weights(one, other):
    return all(torch.equal(one["weights"][name], other["weights"][name]) for name in one["weights"])


@torch.no_grad()
def scored_alone(server, run):
    """The logits and labels of the whole validation set, in one batch with no framework."""
    model = network()
    model.load_state_dict(run["weights"])
    [(images, labels)] = validation_set(server.address, len(SCORED), shard=False)
    return logits_of(model, images), labels


@each_framework
def test_every_sample_comes_once_an_epoch_in_a_new_order(results, framework):
    steps = [step for rank in results(framework) for step in rank["unbroken"]["seen"]]
    orders = [[i for at, indices in steps if at == epoch for i in indices] for epoch in range(EPOCHS)]
    assert [sorted(order) for order in orders] == [list(range(100))] * EPOCHS
    assert all(one != other for one, other in itertools.combinations(orders, 2))


@each_framework
def test_validation_metrics_are_exact(results, server, framework):
    for rank in results(framework):
        logits, labels = scored_alone(server, rank["unbroken"])
        metrics = rank["unbroken"]["metrics"]
        assert metrics["loss"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-5)
        assert metrics["accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())


@each_framework
def test_a_checkpoint_in_mid_epoch_resumes_to_the_same_weights(results, framework):
    for rank in results(framework):
        assert rank["resumed"]["seen"] == rank["unbroken"]["seen"][STOP:]
        assert same_weights(rank["resumed"], rank["unbroken"])
        assert not same_weights(rank["unbroken"], {"weights": network().state_dict()})


def test_a_loader_that_accelerate_prepared_is_refused_on_every_rank(results):
    messages = [message for rank in results("accelerate") for message in rank["wrapped"]]
    assert ["iterate over it directly" in message for message in messages] == [True] * 6


def test_the_trainer_predicts_each_sample_once_and_in_order_however_the_steps_are_cut(results, server):
    for rank in results("transformers"):
        logits, labels = scored_alone(server, rank["unbroken"])
        for predicted, loss in rank["predicted"]:
            torch.testing.assert_close(predicted, logits)
            assert loss == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-5)


def test_the_trainer_resumes_with_gradient_accumulation(results):
    for rank in results("transformers"):
        unbroken, resumed = rank["accumulated"]
        assert resumed["seen"] == unbroken["seen"][7 + 3 :]
        assert same_weights(resumed, unbroken)


def test_a_trainer_from_before_5_25_resumes_to_the_same_weights(results):
    for rank in results("transformers"):
        assert rank["older"]["seen"] == rank["unbroken"]["seen"][STOP:]
        assert same_weights(rank["older"], rank["unbroken"])


def test_a_trainer_from_before_4_52_is_refused_where_it_would_miscount(results):
    for rank in results("transformers"):
        assert "7 batches are not a multiple of gradient_accumulation_steps (3)" in rank["miscounted"]


def test_the_trainer_refuses_to_resume_an_epoch_with_another_step_size(results):
    for rank in results("transformers"):
        assert "a step was 16 samples over all ranks and is now 8" in rank["other batch size"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
    ids=["each step", "epoch end", "validation end"],
)
def test_lightning_resumes_from_every_kind_of_checkpoint(server, tmp_path, when):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.frameworks.jobs.with_lightning import Module, fit

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = fit(Module(server.address, 40), [saver])
    for step in range(1, 9) if "every_n_train_steps" in when else (3, 6):
        resumed = fit(Module(server.address, 40), checkpoint=tmp_path / f"step={step}.ckpt")
        assert resumed["seen"] == unbroken["seen"][step:], step
        assert same_weights(resumed, unbroken), step


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_batch_sampler_resumes_in_mid_epoch(server, tmp_path, monkeypatch, framework):
    def batched(address, batch_size):
        sampler = BatchSampler(RandomSampler(range(100)), 30, drop_last=False)
        return RemoteDataset(address, "float", batch_sampler=sampler, with_index=True)

    job = importlib.import_module(f"tests.frameworks.jobs.with_{framework}")
    monkeypatch.setattr(job, "training_set", batched)
    if framework == "lightning":
        saver = job.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=6)
        unbroken = job.fit(job.Module(server.address), [saver])
        resumed = job.fit(job.Module(server.address), checkpoint=tmp_path / "step=6.ckpt")
    else:
        unbroken = job.fit(job.trainer_for(server.address, tmp_path, ddp_backend=None, save_steps=6))
        trainer = job.trainer_for(server.address, tmp_path, ddp_backend=None)
        resumed = job.fit(trainer, tmp_path / "checkpoint-6")
    assert [len(indices) for _, indices in unbroken["seen"]] == [30, 30, 30, 10] * EPOCHS
    assert resumed["seen"] == unbroken["seen"][6:] and same_weights(resumed, unbroken)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("missing", ["_combined_loader_states_to_load", "_load_combined_loader_states"])
def test_a_lightning_that_restores_in_another_way_trains_but_does_not_resume(server, tmp_path, missing):
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from tests.frameworks.jobs.with_lightning import Module, fit

    def remove(trainer, module):
        loop = trainer.fit_loop
        patch.delattr(loop if missing in vars(loop) else type(loop), missing)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    callbacks = [saver, LambdaCallback(on_train_start=remove)]
    with pytest.MonkeyPatch.context() as patch:
        assert len(fit(Module(server.address, 40), callbacks)["seen"]) == 9
    with pytest.MonkeyPatch.context() as patch, pytest.raises(LoaderError, match="this release of Lightning"):
        fit(Module(server.address, 40), callbacks, checkpoint=tmp_path / "step=1.ckpt")
