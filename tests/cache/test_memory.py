import os

import psutil
import pytest
import torch
from PIL import Image

from loader_client import RemoteDataset
from loader_server.cache.memory import MemoryCache
from loader_server.pipeline.packing import Packer
from loader_server.runtime import machine
from loader_server.workers import worker as loader
from loader_server.workers.messages import INDEX_BITS, Task
from tests.kit import AUGMENT, NORMALIZE, InProcess, folder_dataset, make_folder, picture, stream_digest

VALIDATION = [{"Resize": 40}, {"CenterCrop": 32}]
CIFAR = [{"RandomCrop": {"size": 32, "padding": 4}}, "RandomHorizontalFlip", NORMALIZE]


def same(ours, theirs):
    return all(torch.equal(a[0], b[0]) and a[1] == b[1] for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("memory", [100_000, 50_000_000], ids=["overflowing", "roomy"])
@pytest.mark.parametrize(
    "transforms",
    [
        [],
        AUGMENT,
        VALIDATION,
        [{"Resize": 48}, {"RandomCrop": 32}],
        [{"CenterCrop": 50}, *AUGMENT],
        [{"Pad": 3}],
    ],
)
def test_the_cache_changes_no_byte(photos, transforms, memory):
    plain, cached = (InProcess(folder_dataset(photos, transforms), size) for size in (0, memory))
    for epoch in range(3):
        assert same(cached.samples(epoch=epoch), plain.samples(epoch=epoch))
    assert 0 < cached.registry.memory.used <= memory
    assert cached.registry.counts.hits > 0


def test_small_images_are_made_a_chunk_at_a_time_with_the_same_bytes(tmp_path, monkeypatch):
    dataset = folder_dataset(make_folder(tmp_path, 40, size=(32, 32)), CIFAR)
    plain, cached = InProcess(dataset), InProcess(dataset, 10**7)
    cached.samples()
    monkeypatch.setattr(cached.dataset.makers[""], "_one", None)
    assert same(cached.samples([5, 3, 3, 39, 0], epoch=1), plain.samples([5, 3, 3, 39, 0], epoch=1))


def test_a_large_photo_is_kept_at_each_scale_with_the_same_bytes(tmp_path):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(100, 100).resize((2101, 2003)).save(tmp_path / "a" / "large.jpg", exif=exif)
    dataset = folder_dataset(tmp_path, [{"RandomResizedCrop": {"size": 100, "scale": [0.01, 1]}}])
    plain, cached = InProcess(dataset), InProcess(dataset, 10**8)
    assert same(cached.samples([0] * 30), plain.samples([0] * 30))
    assert 3 <= cached.registry.counts.misses <= 4


def test_a_full_cache_keeps_what_it_has(photos):
    cached = InProcess(folder_dataset(photos), 500_000)
    counts, hits = cached.registry.counts, []
    for indices in (range(100), range(99, -1, -1), range(100)):
        counts.hits = 0
        cached.samples(list(indices))
        hits.append(counts.hits)
    assert hits[0] == 0
    assert 10 < hits[1] == hits[2] < 100


def test_datasets_seeds_and_loaders_share_one_decode(serve, photos):
    datasets = {"a": folder_dataset(photos), "b": folder_dataset(photos, [{"RandomCrop": 16}, NORMALIZE])}
    server = serve({"workers": 2, "datasets": datasets})
    with RemoteDataset(server.address, "a", batch_size=10) as first:
        list(first)
    decoded = server.status()["cache"]["misses"]
    for name, seed in (("a", 1), ("b", 2)):
        with RemoteDataset(server.address, name, batch_size=10, seed=seed) as later:
            assert len(list(later)) == 10
    assert server.status()["cache"]["misses"] == decoded < 200


def test_a_new_trainer_sees_a_file_that_has_changed(serve, tmp_path):
    dataset = folder_dataset(make_folder(tmp_path, 6), VALIDATION)
    server = serve({"workers": 2, "datasets": {"val": dataset}})

    def digest():
        with RemoteDataset(server.address, batch_size=6) as loader:
            return stream_digest(loader)

    before = digest()
    picture(90, 50, seed=99).save(tmp_path / "class0" / "00000.jpg")
    images, labels = zip(*InProcess(dataset).samples(), strict=True)
    assert digest() == stream_digest([(images, torch.tensor(labels))]) != before


def test_auto_gives_memory_back_when_the_machine_runs_short_and_fills_again_later(monkeypatch):
    free = 800 << 20
    monkeypatch.setattr(machine, "memory", lambda: machine.MemoryCache(1000 << 20, free))
    memory, block = MemoryCache("auto"), bytes(1 << 20)
    assert memory.limit == 500 << 20
    offsets = [memory.append(block) for _ in range(40)]
    free = 220 << 20  # 30 MiB less than is to be left.
    memory.govern()
    assert memory.used == memory.limit == 10 << 20
    assert offsets[0] < memory.floor <= offsets[-1]
    assert not memory.append(block)
    if psutil.LINUX:
        assert os.fstat(memory._file.descriptor).st_blocks * 512 < 11 << 20
    free = 800 << 20
    memory.govern()
    assert memory.append(block) > offsets[-1]


def test_memory_given_back_in_the_middle_of_a_chunk_spoils_no_sample(photos, monkeypatch):
    cached = InProcess(folder_dataset(photos, []), 10**8)
    task = Task("train", "", 0, 0, [n << INDEX_BITS | n for n in range(20)], 0, slice(0, 0), frozenset(), "")

    def perform():
        return loader._perform(task, cached.registry, memoryview(bytearray())).runs

    expected, pack = perform(), Packer.pack

    def pack_after_losing_the_cache(self, samples):
        samples = list(samples)
        cached.registry.memory.set_limit(0)
        pack(self, samples)

    monkeypatch.setattr(Packer, "pack", pack_after_losing_the_cache)
    assert perform() == expected
