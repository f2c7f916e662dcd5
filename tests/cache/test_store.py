import errno
import os
import random

import pytest
import torch

from loader_client import RemoteDataset
from loader_server.cache import store
from tests.kit import InProcess, folder_dataset, make_folder, one_dataset, picture, stream_digest


class Case:
    def __init__(self, folder):
        self.root, self.cache = make_folder(folder / "photos", 12), folder / "cache"
        self.files = self.cache / f"tiles-{store.VERSION}"

    def tile_hits(self, **options):
        """Check a new server's samples against the files themselves, and say how many came from tiles."""
        dataset = folder_dataset(self.root, **options)
        stored = InProcess(dataset, cache={"dir": str(self.cache)})
        for ours, theirs in zip(stored.samples(), InProcess(dataset).samples(), strict=True):
            assert torch.equal(ours[0], theirs[0])
        return stored.registry.counts.tile_hits


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def test_it_fills_as_it_goes_into_two_files(case):
    assert [case.tile_hits(), case.tile_hits(), case.tile_hits(exif="ignore")] == [0, 12, 12]
    assert sorted(path.name for path in case.files.iterdir()) == ["log", "records"]


def test_files_that_it_cannot_take_are_served_the_ordinary_way_and_tried_only_once(case):
    picture(50, 50).save(case.root / "class0" / "png.jpg", "PNG")
    picture(50, 50).convert("CMYK").save(case.root / "class0" / "cmyk.jpg")
    damaged = case.root / "class0" / "00000.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-200] + b"\xff\xd9")
    case.tile_hits()
    size = (case.files / "log").stat().st_size
    assert case.tile_hits() == 11
    assert (case.files / "log").stat().st_size == size


def test_a_changed_file_is_noticed_even_with_its_size_and_time_kept(case):
    path = case.root / "class0" / "00000.jpg"
    picture(64, 64, 1).save(path)
    path.write_bytes(path.read_bytes().ljust(9000))
    before = path.stat()
    case.tile_hits()
    picture(64, 64, 2).save(path)
    path.write_bytes(path.read_bytes().ljust(9000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [case.tile_hits(), case.tile_hits()] == [11, 12]


def test_a_new_file_leaves_the_rest_of_the_store_in_use(case):
    case.tile_hits()
    picture(50, 50).save(case.root / "class0" / "0.jpg")
    assert case.tile_hits() == 12


@pytest.mark.parametrize("name", ["log", "records"])
@pytest.mark.parametrize("damage", ["cut", "scrambled", "emptied", "removed"])
def test_a_damaged_store_never_gives_wrong_pixels_and_mends_itself(case, name, damage):
    case.tile_hits()
    path, draw = case.files / name, random.Random(0)
    data = bytearray(path.read_bytes())
    for _ in range(20 * (damage == "scrambled")):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes({"cut": data[: len(data) // 2 + 5], "scrambled": data}.get(damage, b""))
    if damage == "removed":
        path.unlink()
    assert case.tile_hits() < 12
    assert case.tile_hits() == 12


def test_a_full_disk_costs_only_speed(case, monkeypatch):
    write = os.pwrite

    def write_until_full(descriptor, data, offset):
        if offset >= 6000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: 6000 - offset], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_until_full)
        case.tile_hits()
    assert 0 < case.tile_hits() < 12
    assert case.tile_hits() == 12


def test_two_servers_fill_one_folder_at_once(serve, server, photos, tmp_path):
    config = one_dataset(folder_dataset(photos), cache={"memory": 0, "dir": str(tmp_path)})
    servers = [server, serve(config), serve(config)]
    loaders = [RemoteDataset(each.address, "train", batch_size=20, shuffle=True, seed=77) for each in servers]
    for _ in range(3):
        streams = zip(*zip(*loaders, strict=True), strict=True)
        assert len({stream_digest(batches) for batches in streams}) == 1
    assert all(each.status()["cache"]["tile_hits"] >= 150 for each in servers[1:])
