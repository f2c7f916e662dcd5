"""One trainer and several servers, on loopback."""

import contextlib
import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import loader_server
from loader_client import LoaderError, RemoteDataset, SampleError
from loader_client.receive import spread
from loader_protocol.keys import key_path, read_key
from loader_server.cluster.directory import Directory, Membership
from loader_server.config.reader import read_config
from loader_server.server.probe import ask_report
from tests.cluster.streams import digest_while
from tests.kit import folder_dataset, one_dataset, wait_until

ANY_PORT = "tcp://127.0.0.1:0"


def load(servers, name="train", **options):
    return RemoteDataset(servers, name, **{"batch_size": 4, "shuffle": True, "timeout": 30, **options})


def tcp(*servers):
    return [server.addresses[1] for server in servers]


def delivered(server):
    return server.status()["delivered"]


def config(root, other=None, **settings):
    datasets = {
        "train": folder_dataset(root),
        "replacing": folder_dataset(root, on_error="replace", max_bad=1),
    }
    return {"workers": 1, "address": ANY_PORT, "datasets": datasets | (other or {}), **settings}


@pytest.fixture(scope="module")
def copy(photos, tmp_path_factory):
    return shutil.copytree(photos, tmp_path_factory.mktemp("copy") / "photos")


@pytest.fixture(scope="module")
def pair(private_folders, photos, copy):
    """A server with 3 workers, and one with 1 worker and its own copy of the photos."""
    ours = {"data": folder_dataset(photos), "recipe": folder_dataset(photos)}

    fewer = shutil.copytree(photos, copy.with_name("fewer"))
    next(fewer.rglob("*.jpg")).unlink()
    theirs = {"data": folder_dataset(fewer), "recipe": folder_dataset(copy, exif="ignore")}
    configs = [config(photos, ours, workers=3), config(copy, theirs, cache={"memory": 0, "window": 0})]
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        yield [stack.enter_context(server) for server in threads.map(loader_server.start, configs)]


@pytest.fixture
def expected(pair):
    def alone(epoch):
        with load(pair[0].address) as dataset:
            return digest_while(dataset, epoch)

    return alone


@pytest.fixture
def directory(pair, photos):
    settings = read_config(one_dataset(folder_dataset(photos)))
    with contextlib.closing(Directory(settings, ANY_PORT, read_key(key_path()), {})) as listing:
        listing.membership = Membership(tcp(*pair), [])
        yield listing


def await_use(dataset, server, expected):
    before, epochs = delivered(server), iter(range(10, 10**6))

    def used():
        epoch = next(epochs)
        assert digest_while(dataset, epoch) == expected(epoch)
        return delivered(server) > before + 50

    wait_until(used)


def test_the_stream_is_that_of_one_server_and_shares_follow_the_workers(pair, expected, monkeypatch):
    monkeypatch.setattr(spread, "_LAG_SECONDS", 60)  # On a busy machine a server would be benched.
    digests, before = [expected(epoch) for epoch in range(3)], list(map(delivered, pair))
    with load(tcp(*pair), batch_size=7) as dataset, load(pair[0].address) as alone:
        assert [digest_while(dataset, epoch) for epoch in range(3)] == digests
        large, small = (delivered(server) - count for server, count in zip(pair, before, strict=True))
        assert 0 < small < 0.45 * (large + small)
        assert dataset.targets == alone.targets


def test_a_killed_server_is_done_without_and_used_again_when_it_returns(pair, expected, serve, photos):
    doomed = serve(config(photos))
    with load(tcp(pair[1], doomed)) as dataset:
        assert digest_while(dataset, 0, lambda: os.kill(doomed.pid, signal.SIGKILL)) == expected(0)
        await_use(dataset, serve(config(photos), address=doomed.addresses[1]), expected)


def test_a_frozen_server_is_done_without_and_used_again_when_it_thaws(pair, expected, monkeypatch):
    monkeypatch.setattr(spread, "_LAG_SECONDS", 0.3)
    monkeypatch.setattr(spread, "_BACKOFF_SECONDS", 0.5)
    with load(tcp(*pair), timeout=8) as dataset:  # Sooner than a silent link is given up.
        try:
            assert digest_while(dataset, 0, lambda: os.kill(pair[1].pid, signal.SIGSTOP)) == expected(0)
        finally:
            os.kill(pair[1].pid, signal.SIGCONT)
        await_use(dataset, pair[1], expected)


@pytest.mark.parametrize(
    ("name", "what"), [("data", "other data"), ("recipe", "other transforms or options")]
)
def test_servers_that_differ_are_refused(pair, name, what):
    with load(tcp(*pair), name) as dataset, pytest.raises(LoaderError, match=f"127.0.0.1:.* has {what}"):
        len(dataset)


def test_a_server_that_joins_with_other_data_is_left_out(pair, directory, expected, caplog):
    directory.membership = Membership(tcp(pair[0]), [])

    def join():
        directory.membership = Membership(tcp(*pair), [])
        wait_until(lambda: "Going on without that server" in caplog.text)

    with load(directory.addresses[1], "data") as dataset:
        assert digest_while(dataset, 0, join) == expected(0)


@pytest.mark.parametrize("name", ["train", "replacing"])
def test_a_server_that_loses_its_storage_does_not_change_the_stream(
    pair, copy, expected, caplog, monkeypatch, name
):
    monkeypatch.setattr(spread, "_LAG_SECONDS", 60)  # Its retries would get it benched before it answers.
    with load(tcp(*pair), name) as dataset:
        try:
            assert digest_while(dataset, 0, lambda: copy.rename(copy.with_name("away"))) == expected(0)
        finally:
            copy.with_name("away").rename(copy)
    assert caplog.text.count(f"{pair[1].addresses[1]} fails where another does not") == 1


def test_a_sample_that_is_bad_everywhere_is_treated_as_by_one_server(serve, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    servers = [serve(config(root)) for _ in range(2)]
    (root / "class1" / "00049.jpg").write_bytes(b"no photo")
    with load(tcp(*servers)) as dataset, pytest.raises(SampleError, match="00049"):
        list(dataset)
    with load(tcp(*servers), "replacing") as both, load(servers[0].address, "replacing") as alone:
        assert digest_while(both, 0) == digest_while(alone, 0)
        assert both.stats()["replaced"] == 1


def test_a_large_server_is_read_over_several_connections(serve, photos, expected):
    large = serve(config(photos, workers=9))
    with load(tcp(large)) as dataset:
        assert digest_while(dataset, 0) == expected(0)
        port = int(large.addresses[1].rpartition(":")[2])
        assert sum(bool(c.raddr) and c.raddr.port == port for c in psutil.Process().net_connections()) == 2
        assert len(large.status()["trainers"]) == 1


def test_members_are_followed_and_outlast_the_first_address(pair, directory, expected):
    directory.membership = Membership(tcp(pair[0]), [])
    with load(directory.addresses[1]) as dataset:
        assert digest_while(dataset, 0) == expected(0)
        directory.membership = Membership(tcp(*pair), [])
        await_use(dataset, pair[1], expected)
        assert digest_while(dataset, 1, directory.close) == expected(1)
        with pickle.loads(pickle.dumps(dataset)) as twin:
            assert digest_while(twin, 2) == expected(2)


def test_an_encrypted_address_never_leads_to_a_plain_one(directory, serve, photos):
    plain = serve(config(photos, address="tcp+plain://127.0.0.1:0"))
    directory.membership = Membership(tcp(plain), [])
    with load(directory.addresses[1], timeout=1) as dataset, pytest.raises(LoaderError, match="no members"):
        len(dataset)
    with load(directory.addresses[0]) as dataset:
        assert len(dataset) == 25


def test_a_trainer_and_status_are_told_why_there_are_no_members(directory):
    directory.membership = Membership([], ["Node n7 cannot serve: no such folder."])
    assert ask_report(directory.addresses[1]).absent == directory.membership.absent
    with (
        load(directory.addresses[1], timeout=1) as dataset,
        pytest.raises(LoaderError, match="n7 cannot serve"),
    ):
        len(dataset)
