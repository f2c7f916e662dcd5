import numpy as np
import pytest
import torch
from PIL import Image

from loader_client import RemoteDataset
from loader_server.cache import entries
from loader_server.cache.memory import MemoryCache
from loader_server.pipeline.packing import Packer
from loader_server.workers import worker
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
    monkeypatch.setattr(cached.dataset, "_one", None)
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


def test_datasets_seeds_and_workers_share_one_decode(serve, photos):
    datasets = {"a": folder_dataset(photos), "b": folder_dataset(photos, [{"RandomCrop": 16}, NORMALIZE])}
    server = serve({"workers": 2, "datasets": datasets})
    with RemoteDataset(server.address, "a", batch_size=10, shuffle=True) as first:
        list(first)
    decoded = server.status()["cache"]["misses"]
    for name, seed in (("a", 1), ("b", 2)):
        with RemoteDataset(server.address, name, batch_size=10, seed=seed) as later:
            assert len(list(later)) == 10
    assert server.status()["cache"]["misses"] == decoded < 200


def test_sources_that_list_the_same_files_share_their_pixels(photos, tmp_path):
    paths = sorted(photos.rglob("*.jpg"), reverse=True)
    (tmp_path / "fold.csv").write_text("\n".join(["path", *map(str, paths[:30])]))
    fold = {"source": {"type": "manifest", "path": str(tmp_path / "fold.csv")}, "transforms": AUGMENT}
    cached = InProcess(folder_dataset(photos), 10**8, more={"fold": fold})
    cached.samples()
    cached.dataset = cached.registry.dataset("fold")
    ours, theirs = cached.samples(range(30)), InProcess(fold).samples()
    assert all(map(torch.equal, ours, theirs))
    assert (cached.registry.counts.misses, cached.registry.counts.hits) == (100, 30)


@pytest.mark.parametrize("other", [{"exif": "ignore"}, {"transforms": [{"Resize": 20}]}])
def test_other_options_have_entries_of_their_own(tmp_path, other):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(30, 50).save(tmp_path / "turned.jpg", exif=exif)
    plain = folder_dataset(tmp_path, [])
    cached = InProcess(plain, 10**7, more={"other": plain | other})
    cached.samples()
    cached.dataset = cached.registry.dataset("other")
    assert torch.equal(cached.samples()[0], InProcess(plain | other).samples()[0])


def test_every_entry_is_found_alone_and_in_bulk_past_the_first_table(monkeypatch):
    monkeypatch.setattr(entries, "_FIRST_BUCKETS", 4)
    index = entries.Entries(MemoryCache(10**7))
    keys = np.random.default_rng(0).integers(0, 2**64, (900, 2), np.uint64)
    for number, key in enumerate(keys[:600].tolist()):
        index.put(tuple(key), entries.Facts(number, 1), number.to_bytes(2))
    facts, offsets = index.get_many(keys)
    assert facts[:600, 0].tolist() == list(range(600)) and not offsets[600:].any()
    assert [int.from_bytes(row) for row in index.read_many(offsets[:600], 2)] == list(range(600))
    assert [(index.get(tuple(key)) or (0, 0))[1] for key in keys.tolist()] == offsets.tolist()
    index.memory.set_limit(0)
    assert not index.get_many(keys)[1].any() and not index.get(tuple(keys[0].tolist()))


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


def test_memory_given_back_in_the_middle_of_a_chunk_spoils_no_sample(photos, monkeypatch):
    cached = InProcess(folder_dataset(photos, []), 10**8)
    task = Task("train", "", 0, 0, [n << INDEX_BITS | n for n in range(20)], 0, slice(0, 0), frozenset(), "")

    def perform():
        return worker._perform(task, cached.registry, memoryview(bytearray())).runs

    expected, pack = perform(), Packer.pack

    def pack_after_losing_the_cache(self, samples):
        samples = list(samples)
        cached.registry.memory.set_limit(0)
        pack(self, samples)

    monkeypatch.setattr(Packer, "pack", pack_after_losing_the_cache)
    assert perform() == expected
