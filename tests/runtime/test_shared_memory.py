"""Shared files on a Python without memfd_create, on a system without it, and when pages can be refused."""

import errno
import mmap
import os
import tempfile

import psutil
import pytest

from loader_server.cache.holder import hold_memory_cache
from loader_server.cache.memory import overhead
from loader_server.runtime import machine, shared_memory
from loader_server.runtime.shared_memory import SharedFile, anonymous_file

MB = 1 << 20
linux = pytest.mark.skipif(not psutil.LINUX, reason="only Linux has memfd")


def allocated(file):
    return os.fstat(file.descriptor).st_blocks * 512


@pytest.fixture
def no_memfd(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "_memfd_create", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@linux
def test_a_python_built_without_memfd_still_gets_memory_and_gives_it_back(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(mmap, "MADV_REMOVE", raising=False)
    monkeypatch.setattr(machine, "commit_limit", lambda *root: None)
    file = SharedFile.create("test", 8 * MB)
    assert os.readlink(f"/proc/self/fd/{file.descriptor}").startswith("/memfd:loader-server-test")
    file.view[:] = b"x" * (8 * MB)
    file.give_back(MB, 8 * MB)
    assert allocated(file) <= 2 * MB
    assert file.view[MB - 1 : MB + 1] == b"x\0"


def test_an_anonymous_file_is_empty_and_not_inherited():
    with open(anonymous_file("test"), "r+b") as file:
        assert file.read() == b"" and not os.get_inheritable(file.fileno())


@pytest.mark.parametrize("room", [0, 100, 3 * MB + 5])
def test_in_a_folder_that_fills_up_every_mapped_byte_has_been_written(no_memfd, monkeypatch, room):
    write = os.write

    def write_until_full(descriptor, data):
        if not (left := room - os.fstat(descriptor).st_size):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:left])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        file = SharedFile.create("test", 1 << 40)
    assert len(file.view) == len(SharedFile(file.descriptor).view) == room
    file.view[:] = b"x" * room
    file.give_back(0, room)
    assert file.view == b"x" * room  # A hole would need a new block at the next write.


def test_the_cache_takes_part_of_a_folder_and_says_so(no_memfd, monkeypatch):
    said = []
    monkeypatch.setattr("loader_server.runtime.logs.log.warning", lambda *message: said.append(message))
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1, *[4 * (MB + overhead(MB))] * 8)))
    memory = hold_memory_cache(100 * MB).memory
    assert memory.limit == MB and len(said) == 1
    assert memory.append(MB // 2, lambda at: True) and not memory.append(MB // 2 + 1, lambda at: True)


@linux
def test_under_strict_overcommit_slabs_have_their_pages_from_the_start(monkeypatch):
    monkeypatch.setattr(machine, "commit_limit", lambda *root: machine.MemoryInfo(1000 * MB, 16 * MB))
    file = SharedFile.create("test", 1 << 40)
    file.give_back(0, 4 * MB)
    assert allocated(file) >= len(file.view) == 4 * MB
