"""Many trainers on one real server."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import loader_server
from loader_client import LoaderError, RemoteDataset
from tests.kit import folder_dataset, one_dataset, stream_digest, wait_until
from tests.server.peers import Peer, await_no_trainers


@pytest.fixture(scope="module")
def own_server(photos):
    with loader_server.start(
        one_dataset(folder_dataset(photos), cache={"memory": 0, "window": "8MB"})
    ) as running:
        yield running


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda server, **options: stack.enter_context(
            RemoteDataset(
                server.address, "train", **{"batch_size": 10, "shuffle": True, "timeout": 60, **options}
            )
        )


def test_late_trainers_share_whatever_their_batch_and_world_sizes(own_server, connect):
    before = await_no_trainers(own_server)["made"]
    first, second = connect(own_server, batch_size=7), connect(own_server, batch_size=64)
    ranks = [connect(own_server, batch_size=5, rank=rank, world_size=2) for rank in range(2)]
    for data in (first, second, *ranks):
        data.set_epoch(0)
    expected = stream_digest(first)
    assert stream_digest(second) == expected
    assert stream_digest(itertools.chain.from_iterable(zip(*map(list, ranks), strict=True))) == expected
    assert [data.stats()["shared"] for data in (first, second, *ranks)] == [0, 100, 50, 50]
    assert own_server.status()["made"] - before <= 200  # This epoch, and what was prefetched of the next.
    assert stream_digest(other := connect(own_server, seed=1)) != expected and other.stats()["shared"] == 0


def test_a_trainer_beyond_the_window_gets_every_sample_all_the_same(own_server, connect):
    fast, slow = connect(own_server, batch_size=50), connect(own_server, batch_size=20)
    slow.set_epoch(0)
    paused = iter(slow)
    first = next(paused)
    expected = []
    for _ in range(30):
        expected.append(stream_digest(fast))
        assert own_server.status()["window_used"] <= 8_000_000
    assert [stream_digest([first, *paused]), *(stream_digest(slow) for _ in range(29))] == expected
    assert 1000 < slow.stats()["shared"] < 3000


def test_64_trainers_at_once(own_server, connect):
    with connect(own_server) as first:  # pyzmq opens some descriptors of its own at the first batch.
        next(iter(first))
    await_no_trainers(own_server)
    server_process = psutil.Process(own_server.pid)
    descriptors = server_process.num_fds()
    trainers = [connect(own_server, seed=number % 4, batch_size=10 + number) for number in range(64)]
    for data in trainers:
        data.set_epoch(1)
    with ThreadPoolExecutor(64) as pool:
        digests = list(pool.map(stream_digest, trainers))
    assert len(own_server.status()["trainers"]) == 64
    assert digests == digests[:4] * 16 and len(set(digests)) == 4
    for data in trainers:
        data.close()
    assert await_no_trainers(own_server)["window_used"] == 0
    wait_until(lambda: server_process.num_fds() <= descriptors)


def connections(server):
    sockets = psutil.Process(server.pid).net_connections("unix")
    return sum(f"ipc://{each.laddr}" == server.address for each in sockets) - 1  # One is the listener.


def test_lanes_give_the_same_stream_and_max_clients_counts_trainers(serve, photos, connect, own_server):
    wide = serve(one_dataset(folder_dataset(photos), workers=9, max_clients=2))
    one, reference = connect(wide, batch_size=3), connect(own_server)
    for _ in range(3):
        assert stream_digest(one) == stream_digest(reference)
    wait_until(lambda: connections(wide) == 2)
    assert len(wide.status()["trainers"]) == 1
    with Peer(wide.address) as two:
        assert two.greet().lanes == 2
        with pytest.raises(LoaderError, match=r"has 2 trainer.*Raise max_clients"):
            len(connect(wide))
    wait_until(lambda: connections(wide) == 2)
    for _ in range(10):  # A place is free as soon as its trainer has left.
        with connect(wide) as data:
            assert len(next(iter(data))[0]) == 10
