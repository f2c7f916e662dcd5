"""Every source gives the same bytes from memory, from the disk and from its files."""

import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from loader_server.cache.disk.pacing import Pacer
from loader_server.cache.disk.reads import Reads
from loader_server.pipeline import description
from loader_server.pipeline.results import Failure
from tests.kit import AUGMENT, InProcess, encoded, folder_dataset, make_folder, picture
from tests.sources.mock_store import MockStore

pytestmark = pytest.mark.usefixtures("patient")
RECIPES = [
    AUGMENT,
    [],
    [*AUGMENT, "RandomChannelPermutation", "RandomVerticalFlip"],
    [{"Resize": {"size": 40}}, {"CenterCrop": {"size": 32}}],
    [{"RandomCrop": {"size": 24, "padding": 4}}, "RandomVerticalFlip"],
    [{"RandomApply": {"transforms": [{"CenterCrop": {"size": 40}}]}}, {"Resize": {"size": [20, 30]}}],
    [{"RandomCrop": {"size": 40}}, {"Views": {"transforms": AUGMENT}}],
]


def on_disk(dataset, folder, memory=0, disk="auto"):
    return InProcess(dataset, memory, cache={"dir": str(folder / "cache"), "disk": disk})


def epoch(served, number=0, indices=None):
    """What the samples hold, and how many came from memory and from the disk."""
    counts = served.registry.counts
    counts.hits = counts.disk_hits = counts.disk_read = 0
    samples = served.samples(indices, epoch=number, pass_count=number)
    assert not any(isinstance(sample, Failure) for sample in samples), samples
    leaves = tree_leaves(samples)
    if cache := served.registry.cache:
        cache.disk.writer.flush()
    return (
        [leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves],
        counts.hits,
        counts.disk_hits,
    )


def check_tiers(dataset, folder, size):
    plain = InProcess(dataset)
    assert epoch(on_disk(dataset, folder)) == epoch(plain)
    both = on_disk(dataset, folder, memory=10**7)
    assert epoch(on_disk(dataset, folder), 1) == epoch(both, 1) == (epoch(plain, 1)[0], 0, size)
    assert epoch(both, 2) == (epoch(plain, 2)[0], size, 0)
    assert both.registry.counts.disk_read == 0


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = make_folder(tmp_path_factory.mktemp("files") / "images", 6, classes=1, size=(60, 70)).parent
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(70, 60).save(root / "images/class0/turned.jpg", exif=exif)
    picture(60, 70).convert("L").save(root / "images/class0/grey.png")
    paths = sorted((root / "images/class0").iterdir())
    (root / "masks").mkdir()
    with tarfile.open(root / "shard.tar", "w") as tar:
        for number, path in enumerate(paths):
            tar.add(path, path.name)
            picture(60, 70, number).convert("L").save(root / "masks" / f"{path.stem}.png")
    images = [{"id": n, "file_name": path.name, "height": 60, "width": 70} for n, path in enumerate(paths)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [n, 5, 50, 40]} for n in range(8)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (root / "coco.json").write_text(json.dumps(coco))
    return root


@pytest.mark.parametrize("transforms", RECIPES)
def test_any_recipe(files, tmp_path, transforms):
    check_tiers(folder_dataset(files / "images", transforms), tmp_path, 8)


@pytest.mark.parametrize(
    ("kind", "paths"),
    [
        ("tar", {"shards": "shard.tar"}),
        ("segmentation", {"images": "images/class0", "masks": "masks"}),
        ("coco", {"images": "images/class0", "annotations": "coco.json"}),
    ],
)
def test_any_source(files, tmp_path, kind, paths):
    source = {"type": kind, **{key: str(files / path) for key, path in paths.items()}}
    check_tiers({"source": source, "transforms": AUGMENT}, tmp_path, 8)


def test_a_large_photo_is_kept_at_the_scale_that_is_used(tmp_path):
    (tmp_path / "photos/a").mkdir(parents=True)
    picture(100, 100).resize((2100, 2000)).save(tmp_path / "photos/a/large.jpg")
    check_tiers(folder_dataset(tmp_path / "photos"), tmp_path, 1)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.pixels")) < 300_000


def test_each_crop_is_read_once_and_ahead_of_time(photos, tmp_path, monkeypatch):
    epoch(on_disk(folder_dataset(photos), tmp_path))
    served, started, start = on_disk(folder_dataset(photos), tmp_path), [], Reads.start
    disk = served.registry.cache.disk
    monkeypatch.setattr(Reads, "start", lambda *arguments: started.append(disk.hits) or start(*arguments))
    assert epoch(served, 1)[2] == len(started) == 100
    assert all(done <= max(0, number - 8) for number, done in enumerate(started))


def test_what_the_disk_would_deliver_late_is_decoded_and_not_written_again(photos, tmp_path, monkeypatch):
    epoch(on_disk(folder_dataset(photos), tmp_path))
    # In turn: a read, one that is declined, a sample that is not even looked up, and a disk that has caught up.
    served, answers = on_disk(folder_dataset(photos), tmp_path), iter([True, False, False, True] * 50)
    monkeypatch.setattr(Pacer, "should_read", lambda *_: next(answers))
    assert epoch(served, 1) == (epoch(InProcess(folder_dataset(photos)), 1)[0], 0, 34)
    assert served.registry.cache.disk.folder.ledger().entries == 100


def test_with_part_in_memory_the_disk_serves_the_rest(photos, tmp_path):
    epoch(on_disk(folder_dataset(photos), tmp_path))
    served = on_disk(folder_dataset(photos), tmp_path, memory=600_000)
    assert epoch(served, 1)[1:] == (0, 100)
    samples, from_memory, from_disk = epoch(served, 2)
    assert samples == epoch(InProcess(folder_dataset(photos)), 2)[0]
    assert from_memory > 10 and from_disk > 10 and from_memory + from_disk == 100


def test_what_the_disk_was_too_busy_for_is_added_from_memory(files, tmp_path, monkeypatch):
    folders = {"images": str(files / "images/class0"), "masks": str(files / "masks")}
    dataset = {"source": {"type": "segmentation", **folders}, "transforms": AUGMENT}
    served = on_disk(dataset, tmp_path, memory=10**7)
    with monkeypatch.context() as patch:
        patch.setattr(Pacer, "should_write", lambda _: False)
        epoch(served)
    samples, from_memory, _ = epoch(served, 1)
    assert from_memory == 8 and epoch(on_disk(dataset, tmp_path), 1) == (samples, 0, 8)


def test_a_changed_file_or_library_is_decoded_anew(tmp_path, monkeypatch):
    dataset = folder_dataset(make_folder(tmp_path / "photos", 4, classes=1))
    epoch(on_disk(dataset, tmp_path))
    picture(50, 50).save(tmp_path / "photos/class0/00000.jpg")
    assert epoch(on_disk(dataset, tmp_path)) == (epoch(InProcess(dataset))[0], 0, 3)
    monkeypatch.setattr(description, "libraries", lambda: "Pillow 99")
    assert epoch(on_disk(dataset, tmp_path))[2] == 0


def test_an_external_prefix_is_run_anew_once_any_package_changes(photos, tmp_path, monkeypatch):
    dataset = folder_dataset(photos, [{"RGB": {"deterministic": True}}, *AUGMENT])
    epoch(on_disk(dataset, tmp_path), indices=range(3))
    assert epoch(on_disk(dataset, tmp_path), indices=range(3))[2] == 3
    monkeypatch.setattr(description, "_installed", lambda: ["torchvision-99.dist-info"])
    assert epoch(on_disk(dataset, tmp_path), indices=range(3))[2] == 0


def test_a_file_swapped_during_its_read_is_not_kept_under_the_other_ones_key(tmp_path):
    link = tmp_path / "photos/a/link.jpg"
    link.parent.mkdir(parents=True)
    for number in range(2):
        picture(50, 50, number).save(tmp_path / f"{number}.jpg")

    def point_at(number):
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / f"{number}.jpg")

    point_at(0)
    served = on_disk(dataset := folder_dataset(tmp_path / "photos"), tmp_path)
    read = served.source.read_bytes
    served.source.read_bytes = lambda index: point_at(1) or read(index)
    epoch(served)
    point_at(0)
    assert epoch(on_disk(dataset, tmp_path))[0] == epoch(InProcess(dataset))[0]


@pytest.mark.parametrize(("disk", "pixels"), [("auto", range(40, 41)), (900_000, range(10, 30))])
def test_no_remote_file_is_downloaded_twice_while_the_files_fit(tmp_path, monkeypatch, disk, pixels):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MockStore() as store:
        for number in range(40):
            store.files[f"set/a/{number:02}.jpg"] = encoded(picture(100, 100, number))
        dataset = folder_dataset(f"{store.root('http')}/set")
        # Building forks, so it comes before any download has started a thread.
        plain, first, second = InProcess(dataset), *(on_disk(dataset, tmp_path, disk=disk) for _ in range(2))
        expected = epoch(plain)[0]
        store.take()
        assert epoch(first)[0] == expected and store.take() == ["GET"] * 40
        samples, _, from_disk = epoch(second)
        assert samples == expected and from_disk in pixels and store.take() == ["HEAD"] * 40
        store.files["set/a/00.jpg"] = encoded(Image.fromarray(np.zeros((9, 9, 3), np.uint8)))
        assert epoch(second, 1)[0] == epoch(plain, 1)[0]
        store.shutdown()


def test_the_images_of_a_remote_pair_are_never_mixed_up(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MockStore() as store:
        urls = [f"{store.root('http')}/{number}.jpg" for number in range(2)]
        store.files |= {f"{number}.jpg": encoded(picture(50, 50, number)) for number in range(2)}
        (tmp_path / "pairs.csv").write_text(f"a,b\n{','.join(urls)}\n")
        source = {
            "type": "manifest",
            "path": str(tmp_path / "pairs.csv"),
            "fields": {"a": "image", "b": "image"},
        }
        plain, served = InProcess({"source": source}), on_disk({"source": source}, tmp_path)
        expected = epoch(plain)[0]
        assert epoch(served)[0] == expected
        monkeypatch.setattr(served.registry.cache, "get", lambda *_: None)  # As if its pixels were dropped.
        assert epoch(served, 1)[0] == expected
        store.shutdown()
