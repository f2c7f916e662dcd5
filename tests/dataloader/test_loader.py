"""How the Dataset reaches the workers, what is sped up there, and the loader as an object."""

import copy
import inspect
import json
import multiprocessing
import os
import pickle
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import loader_server
from loader_client import RemoteDataset
from loader_server import DataLoader
from loader_server.dataloader import keeper
from loader_server.runtime import machine
from loader_server.runtime.user_code import load_factory
from loader_server.server.probe import ask_report
from tests.cli.running import call
from tests.dataloader.examples import Calls, Stream, plain
from tests.kit import MEAN, STD, run_python, wait_until

FACTOR = 1


def augmented(photos, side=96):
    steps = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return ImageFolder(photos, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))


def images_of(loader):
    torch.manual_seed(0)
    return torch.cat([images for images, _ in loader])


def test_the_signature_is_torchs_and_three_more():
    ours, theirs = (list(inspect.signature(kind).parameters) for kind in (DataLoader, data.DataLoader))
    assert ours[: len(theirs)] == theirs and ours[-3:] == ["cache", "optimize", "device"]
    assert DataLoader(range(3)).num_workers == machine.cores() and DataLoader(Stream()).num_workers == 1
    with pytest.raises(ValueError, match="optimize must be"):
        DataLoader(range(3), optimize="fast")
    with pytest.raises(ValueError, match="memory"):
        loader_server.install(cache={"memroy": 0})


@pytest.mark.parametrize(("persistent", "second"), [(False, [0, 5]), (True, [0, 1])])
def test_a_pass_sees_changes_unless_the_workers_persist(monkeypatch, persistent, second):
    loader = DataLoader(
        Calls(2, lambda index: index * FACTOR), None, num_workers=1, persistent_workers=persistent
    )
    assert list(loader) == [0, 1]
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert list(loader) == second


def test_workers_have_one_thread_and_share_a_managers_objects_and_a_value():
    value = multiprocessing.Value("i", 7)
    with multiprocessing.Manager() as manager:
        seen = manager.dict(start=0)

        def sample(index):
            seen[index] = index
            return seen[index], value.value, torch.get_num_threads()

        assert list(DataLoader(Calls(40, sample), None, num_workers=2)) == [[n, 7, 1] for n in range(40)]
        assert len(seen) == 41


SPAWNED = """
import multiprocessing, os, torch
from torch.utils.data import Dataset, get_worker_info
from loader_server import DataLoader

IMPORTED_IN = os.getpid()

class Mine(Dataset):
    def __init__(self, function):
        self.function, self.table = function, torch.arange(4)
        self.value = multiprocessing.get_context("spawn").Value("i", 1)
        self.shared = torch.ones(()).share_memory_()

    def __getitem__(self, index):
        factor = self.value.value * int(self.shared)
        return self.function(self.table[index].item()) * factor, IMPORTED_IN == os.getpid()

if __name__ == "__main__":
    def main(offset):
        class Local(tuple):
            def method(self): ...

        method = Local.method
        dataset = Mine(lambda number: number + offset)
        loader = DataLoader(dataset, None, sampler=range(3), num_workers=2, multiprocessing_context="spawn",
                            collate_fn=Local, persistent_workers=True)
        print(list(loader), dataset.table.is_shared())
        dataset.value.value = 2
        dataset.shared += 4
        print([type(batch) is Local and batch[0] for batch in loader], Local.method is method)
    main(10)
"""


def test_with_spawn_each_worker_imports_the_script_and_unpickles_even_closures(tmp_path):
    printed = run_python(SPAWNED, folder=tmp_path).splitlines()
    assert printed == ["[(10, True), (11, True), (12, True)] False", "[100, 110, 120] True"]


def test_unchanged_code_is_sped_up_in_the_workers_alone_and_its_pixels_last(photos, monkeypatch):
    monkeypatch.setattr(keeper, "_FORKED_SECONDS", 0.0)
    dataset, opening = augmented(photos), Image.open.__code__
    expected = images_of(data.DataLoader(dataset, 20, True, num_workers=2))
    first = DataLoader(dataset, 20, True, num_workers=2, optimize="exact", cache={"memory": "31MB"})
    assert torch.equal(images_of(first), expected)
    stats = first.stats()
    assert [stats[name] for name in ("batches", "samples", "cache_hits", "cache_misses")] == [5, 100, 0, 100]
    assert stats["sped_up/Normalize"] == 100 and stats["worker_seconds/RandomResizedCrop"] > 0
    # The process that holds the pixels does not go on holding the trainer's memory.
    [holder] = keeper._keepers.values()
    wait_until(lambda: "resume" in psutil.Process(holder.process.pid).cmdline()[-1])
    assert torch.equal(images_of(first), expected) and first.stats()["cache_hits"] > 80
    assert first.stats()["sped_up/Normalize"] == 200
    second = DataLoader(dataset, 20, True, num_workers=2, cache={"memory": "31MB"})
    assert (images_of(second) - expected).abs().max() < 2.01 / 255 / min(STD)
    assert second.stats()["cache_hits"] > 80
    untouched = DataLoader(dataset, 20, True, num_workers=2, optimize="none")
    assert torch.equal(images_of(untouched), expected)
    assert not any(name.startswith("sped_up") for name in untouched.stats())
    assert Image.open.__code__ is opening


def test_one_line_says_what_was_sped_up(photos, capfd):
    loader = DataLoader(type("Announced", (Calls,), {})(8, augmented(photos).__getitem__), 4, num_workers=1)
    list(loader), list(loader)
    assert capfd.readouterr().err.count("loader-server: Announced: Sped up ") == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batches_arrive_on_the_device(photos, workers, device):
    dataset = data.Subset(augmented(photos), range(4))
    [(images, labels)] = DataLoader(dataset, 4, num_workers=workers, device=device)
    assert (images.device.type, labels.device.type, images.dtype) == (device, device, torch.float32)


@pytest.mark.cuda
def test_batches_are_pinned(photos):
    assert all(
        part.is_pinned() for batch in DataLoader(augmented(photos), 20, pin_memory=True) for part in batch
    )


def test_a_copy_has_workers_of_its_own():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, optimize="exact")
    batches = iter(loader)
    for twin in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert plain(list(twin)) == plain(list(torch.arange(4).view(2, 2)))
        assert twin.optimize == "exact" and twin.stats()["batches"] == 2
    assert next(batches).tolist() == [0, 1]


def test_install_reaches_subclasses_and_loaders_that_exist_already():
    class Repeating(data.DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    parents = Calls(1, lambda index: os.getppid())
    loaders = [data.DataLoader(parents, None, num_workers=1), Repeating(parents, None, num_workers=1)]
    assert [list(loader) for loader in loaders] == [[os.getpid()]] * 2
    loader_server.install(cache={"memory": 0})
    assert os.getpid() not in [parent for loader in loaders for parent in loader]
    assert list(data.DataLoader(parents, None)) == [os.getppid()]


def test_status_shows_a_dataloaders_server(tmp_path):
    batches = iter(DataLoader(range(12), 4, num_workers=2))
    assert len([next(batches) for _ in range(3)]) == 3
    assert ask_report(batches._connection._server.address).delivered == 12
    result = call("status", "--config", tmp_path / "data.yaml", "--json", "--interval", "0.05")
    [server] = json.loads(result.stdout)["servers"]
    assert server["loaders"] == 2 and server["datasets"][0]["size"] == 12 and server["cache_limit"] > 0


@pytest.mark.parametrize("dataset", [data.TensorDataset(torch.ones(3)), Stream(), [(1, 2)]])
def test_a_dataset_given_to_remote_dataset_points_here(dataset):
    with pytest.raises(TypeError, match=r"loader_server\.DataLoader"):
        RemoteDataset(dataset, batch_size=1)


def test_a_factory_from_main_points_here():
    with pytest.raises(loader_server.ServerError, match=r"loader_server\.DataLoader"):
        load_factory("__main__:build", Path())


def test_importing_the_package_is_light(tmp_path):
    script = "import sys, loader_server; print({'torch', 'numpy', 'zmq', 'pydantic'} & set(sys.modules))"
    assert run_python(script, folder=tmp_path) == "set()\n"
