"""The disk tier's files, through `PixelCache`: whatever happens to them, a read gives the right pixels."""

import errno
import os
import random
import signal
import stat
import threading
import time

import numpy as np
import psutil
import pytest
import xxhash

from loader_server.cache.disk import pacing, writer
from loader_server.cache.disk.folder import Folder
from loader_server.cache.disk.keeper import Keeper
from loader_server.cache.pixels import open_cache
from loader_server.config.model import CacheConfig
from loader_server.sample.reader import Decoded, cut
from tests.kit import wait_until

pytestmark = pytest.mark.usefixtures("patient")
MB = 10**6


def key(number):
    return divmod(xxhash.xxh3_128_intdigest(str(number).encode()), 1 << 64)


def image(number, most=160):
    draw = np.random.default_rng(number)
    return draw.integers(0, 256, (*draw.integers(2, most, 2), draw.choice([1, 3, 4])), np.uint8)


def opened(folder, disk="auto"):
    return open_cache(CacheConfig(dir=str(folder), disk=disk), None)


def read(cache, number, region=None, most=160):
    """Checks the pixels, and says whether they came from the disk."""
    pixels, before = image(number, most), cache.disk.hits
    reader = cache.find(key(number), lambda: Decoded(pixels)) or cache.caching(key(number), Decoded(pixels))
    assert (reader.height, reader.width) == pixels.shape[:2]
    region = region or (0, 0, *pixels.shape[:2])
    assert np.array_equal(reader.read(region), cut(pixels, region))
    return cache.disk.hits > before


def epoch(cache, numbers, **options):
    hits = 0
    for count, number in enumerate(numbers):
        hits += read(cache, number, **options)
        if count % 30 == 29:
            cache.disk.writer.flush()
    cache.disk.writer.flush()
    return hits


def size_of(folder):
    return sum(path.stat().st_size for path in Folder(folder).path.iterdir() if path.name != "ledger")


def test_another_cache_reads_any_region_that_the_first_has_kept(tmp_path):
    first, second, draw = opened(tmp_path), opened(tmp_path), random.Random(0)
    for numbers in (range(5), range(5, 400)):  # The index grows under the second.
        assert epoch(first, numbers) == 0
        for number in numbers:
            height, width, _ = image(number).shape
            top, left = draw.randrange(height), draw.randrange(width)
            assert read(
                second, number, (top, left, draw.randint(1, height - top), draw.randint(1, width - left))
            )
    assert len(list(Folder(tmp_path).path.iterdir())) == 3


def test_a_crop_reads_little_more_than_its_rows_and_they_stay_its_own(tmp_path):
    cache, pixels = opened(tmp_path), np.random.default_rng(0).integers(0, 256, (1600, 1000, 3), np.uint8)
    cache.caching(key(0), Decoded(pixels)).whole()
    cache.disk.writer.flush()
    crops = [cache.find(key(0), None).read((top, 5, 100, 50)) for top in range(0, 1500, 50)]
    assert cache.disk.bytes_read < 2 * 30 * 100 * 3000
    assert all(np.array_equal(crop, pixels[50 * n : 50 * n + 100, 5:55]) for n, crop in enumerate(crops))


@pytest.mark.parametrize("seed", range(12))
def test_damage_costs_a_decode_and_is_mended(tmp_path, seed):
    epoch(running := opened(tmp_path, 8 * MB), range(40))
    draw, paths = (
        random.Random(seed),
        sorted(Folder(tmp_path).path.iterdir(), key=lambda path: len(path.name)),
    )
    path = paths[seed % 3]  # The index, the ledger or a segment.
    data = bytearray(path.read_bytes())
    if seed // 3 == 0:
        path.unlink()
    elif seed // 3 == 1:
        path.write_bytes(data[: len(data) // 2])
    else:
        for at in draw.sample(range(len(data)), min(len(data), 60)) if seed // 3 == 2 else range(len(data)):
            data[at] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
    hits = epoch(cache := opened(tmp_path, 8 * MB), range(40))
    assert hits == 40 if path.name == "ledger" else hits < 40
    epoch(running, range(40))
    assert epoch(cache, range(40)) == 40


def test_writers_that_are_killed_at_any_moment_leave_only_right_pixels(tmp_path):
    cache = opened(tmp_path)
    for turn in range(3):
        before, children = cache.disk.folder.ledger().entries, []
        for child in range(2):
            if (pid := os.fork()) == 0:
                try:
                    epoch(cache, range((2 * turn + child) * 10**5, 10**7), most=60)
                finally:
                    os._exit(1)
            children.append(pid)
        try:
            wait_until(lambda before=before: cache.disk.folder.ledger().entries > before + 150)
        finally:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    numbers = [first + number for first in range(0, 6 * 10**5, 10**5) for number in range(120)]
    assert epoch(cache, numbers, most=60) >= 90
    assert epoch(cache, numbers, most=60) == len(numbers)


def test_a_full_cache_stays_within_its_limit_and_keeps_what_it_has(tmp_path):
    cache = opened(tmp_path, 2 * MB)
    hits = [epoch(cache, random.Random(seed).sample(range(300), 300)) for seed in range(3)]
    assert 0 == hits[0] < hits[1] <= hits[2] < 300
    assert 1.7 * MB < size_of(tmp_path) <= 2 * MB


def test_outdated_entries_give_way_to_those_that_keep_being_asked_for(tmp_path, monkeypatch):
    cache, now = opened(tmp_path, 3 * MB), time.time()
    epoch(cache, range(300))
    hits = []
    for minutes in range(20, 26):
        monkeypatch.setattr(time, "time", lambda minutes=minutes: now + 60 * minutes)
        hits.append(epoch(cache, range(1000, 1080)))
    assert hits[0] == 0 and hits[-1] == 80


def test_space_is_given_back_when_something_else_fills_the_disk(tmp_path, monkeypatch):
    free = [100 * MB]
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((1, 1, 200 * MB, 0, free[0], *[0] * 5)))
    epoch(cache := opened(tmp_path), range(100))
    keeper = Keeper(CacheConfig(dir=str(tmp_path)))
    try:
        assert keeper.limit == (100 * MB + keeper.used) // 2 and keeper.used == size_of(tmp_path) > MB
        segment = open(next(Folder(tmp_path).path.glob("*.pixels")), "rb")  # noqa: SIM115
        free[0] = MB
        wait_until(lambda: keeper.used == 0)
    finally:
        keeper.close()
    with segment:
        assert segment.read() == b""  # A worker that has it open holds no space.
    assert epoch(cache, range(100)) == size_of(tmp_path) == 0


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_is_still_read_and_is_reported_once(tmp_path, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    epoch(opened(tmp_path), range(20))
    said = []
    monkeypatch.setattr(writer.log, "warning", lambda text, *values: said.append(text % values))
    monkeypatch.setattr(os, "pwrite", refuse)
    cache = opened(tmp_path)
    assert epoch(cache, range(40)) == epoch(cache, range(40)) == 20
    assert len(said) == 1 and str(tmp_path) in said[0] and os.strerror(number) in said[0]


def test_a_stalled_disk_stalls_no_worker(tmp_path, monkeypatch):
    def stalled(call):
        return lambda *arguments: calls.append(call) or (resumed.wait(60) and call(*arguments))

    epoch(opened(tmp_path), range(100))
    calls, resumed, preadv = [], threading.Event(), os.preadv
    monkeypatch.setattr(pacing, "_MOST_CREDIT", 0.05)
    monkeypatch.setattr(os, "preadv", stalled(preadv))
    monkeypatch.setattr(os, "pwrite", stalled(os.pwrite))
    cache = opened(tmp_path)
    try:
        assert not any(read(cache, number) for number in range(600))
        assert 0 < calls.count(preadv) <= 4
    finally:
        resumed.set()
    cache.disk.writer.flush()


def test_a_deleted_folder_is_made_again(tmp_path):
    epoch(cache := opened(tmp_path / "cache"), range(10))
    (tmp_path / "cache").rename(tmp_path / "gone")
    for path in sorted((tmp_path / "gone").rglob("*"), reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    for _ in range(2):
        epoch(cache, range(10, 20))
    assert epoch(opened(tmp_path / "cache"), range(10, 20)) == 10


def test_the_files_are_private_and_a_planted_folder_is_not_used(tmp_path):
    Folder(tmp_path).path.mkdir(0o755)
    epoch(opened(tmp_path), range(3))
    assert [path for path in tmp_path.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    (tmp_path / "other").mkdir()
    Folder(tmp_path / "other").path.symlink_to(Folder(tmp_path).path)
    assert epoch(opened(tmp_path / "other"), range(6)) == 0
    assert Folder(tmp_path).ledger().entries == 3


def test_only_the_tile_stores_own_files_are_removed(tmp_path):
    mine = [
        "notes.txt",
        "records",
        "tiles-1/mine",
        "tiles-2/log",
        f"{Folder(tmp_path).path.name}/mine.pixels",
    ]
    for name in [*mine, "tiles-1/records", "tiles-1/log"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    Keeper(CacheConfig(dir=str(tmp_path), disk=0)).close()
    assert sorted(
        str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()
    ) == sorted(mine)


def test_descriptors_do_not_pile_up(tmp_path):
    epoch(cache := opened(tmp_path), range(30))
    before = psutil.Process().num_fds()
    epoch(cache, range(300))
    assert psutil.Process().num_fds() <= before + 2
