import os
import resource

import pytest

from loader_server.errors import ServerError
from loader_server.runtime import machine

MB = 1 << 20


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def write(membership, files):
        for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return write


def test_cores_are_the_least_of_affinity_quota_and_grant(root, monkeypatch):
    assert machine.cores(root("0::/job/step", {"job/step/cpu.max": "max 100000"})) == 32
    limited = root("0::/job/step", {"job/cpu.max": "550000 100000"})
    assert machine.cores(limited) == 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert machine.cores(limited) == 4


def test_cores_under_version_1(root):
    files = {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}
    assert machine.cores(root("3:cpu,cpuacct:/docker/abc", files)) == 3


def test_memory_is_the_tightest_group_and_counts_file_pages_as_free(root):
    files = {
        "job/step/memory.max": "max",
        "job/memory.max": 300 * MB,
        "job/memory.current": 250 * MB,
        "job/memory.stat": f"anon 1\nshmem {90 * MB}\ninactive_file {30 * MB}\nactive_file {20 * MB}",
    }
    assert machine.memory(root("0::/job/step", files)) == (300 * MB, 100 * MB)


def test_tasks_have_the_same_limiters_only_under_one_allowance(root):
    files = {
        "a/memory.max": 300 * MB,
        "a/1/memory.max": "max",
        "a/2/memory.max": "max",
        "b/memory.max": 300 * MB,
    }
    one, two, other, free = (
        machine.memory_limiters(root(f"0::/{at}", files)) for at in ("a/1", "a/2", "b", "c")
    )
    assert one == two != other and one and other and not free


def test_memory_under_version_1(root):
    files = {
        "memory/memory.limit_in_bytes": 200 * MB,
        "memory/memory.usage_in_bytes": 150 * MB,
        "memory/memory.stat": f"total_inactive_file {10 * MB}\ntotal_active_file 0",
    }
    assert machine.memory(root("4:memory:/docker/abc", files)) == (200 * MB, 60 * MB)


def test_strict_overcommit_limits_the_memory(tmp_path):
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text(
        "CommitLimit: 204800 kB\nCommitted_AS: 153600 kB\nHugePages_Total: 0\n"
    )
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text("0\n")
    assert machine.commit_limit(tmp_path) is None
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text("2\n")
    assert machine.memory(tmp_path) == (200 * MB, 50 * MB)


@pytest.mark.parametrize("kind", [resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC])
def test_automatic_workers_stay_within_the_limits(root, monkeypatch, kind):
    monkeypatch.setattr(
        resource, "getrlimit", lambda asked: (64 if asked == kind else resource.RLIM_INFINITY,) * 2
    )
    monkeypatch.setattr("os.getuid", lambda: 1000)
    monkeypatch.setattr(machine, "_threads_in_use", lambda: 40)
    workers = machine.cores(root("0::/", {}))
    assert 1 < workers < 32
    machine.check_limits(workers)
    with pytest.raises(ServerError, match=r"`ulimit -[nu]` allows 64 "):
        machine.check_limits(workers + 1)
