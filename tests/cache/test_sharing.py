"""One memory cache for all of a user's servers."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from loader_client import RemoteDataset
from loader_protocol.addresses import private_folder
from loader_server.cache import holder
from loader_server.runtime import machine, shared_memory
from tests.kit import alive, folder_dataset, make_folder, one_dataset, stream_digest, wait_until

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="elsewhere each server has its own")

MB = 1 << 20
HOLD = """
import os, sys, psutil
from loader_server.cache.holder import hold_memory_cache
print(flush=True)
setting, before = input(), psutil.Process().memory_info().vms
held = hold_memory_cache(setting if setting == "auto" else int(setting))
mapped = psutil.Process().memory_info().vms - before
print(os.fstat(held.descriptor).st_ino, held.memory.capacity, mapped, flush=True)
input()
"""


@pytest.fixture
def holders():
    """`holders(*settings)` has a process for each ask at one instant, and gives it with its inode and sizes."""

    def start(*settings, limit="unlimited"):
        command = ["sh", "-c", f'ulimit -v {limit}; exec "$@"', "sh", sys.executable, "-c", HOLD]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        started = [stack.enter_context(subprocess.Popen(command, env=environment, **pipes)) for _ in settings]
        for process in started:
            stack.callback(process.kill)
            process.stdout.readline()
        for process, setting in zip(started, settings, strict=True):
            print(setting, file=process.stdin, flush=True)
        return [(process, *map(int, process.stdout.readline().split())) for process in started]

    with contextlib.ExitStack() as stack:
        yield start


def caches_of(pid):
    files = Path(f"/proc/{pid}/fd").iterdir()
    return {file.stat().st_ino for file in files if "memfd:loader-server-cache" in os.path.realpath(file)}


def epoch(server, seed=0):
    with RemoteDataset(server.address, batch_size=10, shuffle=True, seed=seed) as loader:
        return stream_digest(loader)


def test_two_servers_hold_one_copy_and_survive_each_other(serve, photos):
    first, second = (serve(one_dataset(folder_dataset(photos), workers=1)) for _ in range(2))
    expected = epoch(first)
    used = first.status()["cache"]["used"]
    assert epoch(second) == expected
    assert second.status()["cache"]["used"] == used > 0
    assert len(caches_of(first.pid) | caches_of(second.pid)) == 1
    assert not caches_of(first.pid) & caches_of(os.getpid())

    later = epoch(first, seed=1)
    family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
    family[0].kill()
    wait_until(lambda: not any(map(alive, family)))
    psutil.Process(second.pid).children()[0].kill()  # Its fork server.
    wait_until(lambda: second.status()["restarts"])
    assert epoch(second, seed=1) == later
    assert second.status()["cache"]["misses"] == 0


def test_what_an_ended_server_left_gives_way_and_a_frozen_one_stops_nobody(serve, photos, tmp_path, holders):
    ((keeper, *_),) = holders(MB)
    keeper.send_signal(signal.SIGSTOP)
    first = serve(one_dataset(folder_dataset(photos), workers=1, cache={"memory": MB}))
    epoch(first)
    first.close()
    second = serve(one_dataset(folder_dataset(make_folder(tmp_path, 20)), workers=1, cache={"memory": MB}))
    assert second.status()["cache"]["used"] > 0.7 * MB
    seeds = iter(range(10**6))

    def all_are_found():
        before = second.status()["cache"]["misses"]
        epoch(second, next(seeds))
        return second.status()["cache"]["misses"] == before

    wait_until(all_are_found)


def test_those_that_start_at_once_make_one_which_ends_with_the_last(holders):
    def dangling():
        return [link for link in private_folder().glob("memory-*") if not link.exists()]

    together = holders(*["auto"] * 4)
    (inode,) = {each[1] for each in together}
    for process, *_ in together[:3]:
        process.kill()
        process.wait()
    assert len(dangling()) >= 3
    ((late, found, *_),) = holders("auto")
    assert found == inode and not dangling()
    for process in (late, together[3][0]):
        process.kill()
        process.wait()
    assert holders("auto")[0][1] != inode


def test_each_size_bounds_its_own_cache_and_its_address_space(holders):
    found = [*holders(100 * MB, 100 * MB, 300 * MB), *holders("auto", limit=1_500_000)]
    inodes, capacities = [each[1] for each in found], [each[2] for each in found]
    assert inodes[0] == inodes[1] and len(set(inodes)) == 3
    assert capacities[:3] == [100 * MB, 100 * MB, 300 * MB] and 100 * MB < capacities[3] < 150 * MB
    assert all(capacity < mapped < 1.02 * capacity + 16 * MB for _, _, capacity, mapped in found)


@pytest.mark.parametrize("difference", ["none", "frozen in the lock", "group", "cgroup", "format"])
def test_who_shares(difference, holders, monkeypatch):
    ((_, inode, *_),) = holders(MB)
    folder = os.open(private_folder(), os.O_RDONLY)
    if difference == "frozen in the lock":
        monkeypatch.setattr(holder, "_LOCK_SECONDS", 0.05)
        fcntl.flock(folder, fcntl.LOCK_EX)
    elif difference == "group":
        monkeypatch.setenv(holder.GROUP_VARIABLE, "other")
    elif difference == "cgroup":
        monkeypatch.setattr(machine, "memory_limiters", lambda: [-1])
    elif difference == "format":
        monkeypatch.setattr(holder, "FORMAT", 0)
    with contextlib.closing(holder.hold_memory_cache(MB)) as held:
        os.close(folder)
        status = os.fstat(held.descriptor)
    assert (status.st_ino == inode) == (difference in ("none", "frozen in the lock"))
    assert status.st_mode & 0o777 == 0o600


def test_a_link_to_anything_else_is_not_opened(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    assert shared_memory.reopen(tmp_path / "pipe", "cache") is None
    with open(shared_memory.anonymous_file("cache")) as file:
        link = Path(f"/proc/self/fd/{file.fileno()}")
        os.close(shared_memory.reopen(link, "cache"))
        assert shared_memory.reopen(link, "other") is None
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert shared_memory.reopen(link, "cache") is None
