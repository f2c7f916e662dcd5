"""A client that misbehaves is refused, while a trainer beside it gets the stream that it always gets."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import loader_server
from loader_client import LoaderError, RemoteDataset
from loader_protocol.codec import encode
from loader_protocol.messages import (
    MAX_BATCH,
    MAX_PENDING,
    MAX_REQUEST_BYTES,
    Batch,
    Bye,
    Cancel,
    Confirm,
    Request,
    Status,
    Welcome,
)
from loader_protocol.report import Report
from tests.kit import folder_dataset, one_dataset, stream_digest, wait_until
from tests.protocol.garbage import GARBAGE, INTEGERS
from tests.server.peers import Peer, request

ALLOWANCE = 2_000_000
BATCH_BYTES = 10 * 3 * 200 * 200


@pytest.fixture(scope="module")
def target(photos):
    config = one_dataset(folder_dataset(photos), client_allowance=ALLOWANCE, cache={"window": 0})
    config["datasets"]["large"] = folder_dataset(photos, [{"Resize": {"size": [200, 200]}}])
    with loader_server.start(config) as running:
        yield running
        assert running.status()["restarts"] == 0


@pytest.fixture
def peer(target):
    over = threading.Event()

    def train():
        digests = []
        with RemoteDataset(target.address, "train", batch_size=10, shuffle=True, timeout=30) as data:
            for last in iter(over.is_set, None):
                data.set_epoch(0)
                digests.append(stream_digest(data))
                if last and len(digests) > 1:
                    return digests
                over.wait(0.05)

    with ThreadPoolExecutor(1) as pool, Peer(target.address) as misbehaving:
        bystander = pool.submit(train)
        yield misbehaving
        over.set()
        assert len(set(bystander.result())) == 1


def answers_so_far(peer):
    """The server reads a connection in order, so its report marks the end of what came before."""
    peer.send(Status())
    return list(itertools.takewhile(lambda answer: not isinstance(answer, Report), iter(peer.receive, None)))


def held(server):
    return [trainer["held"] for trainer in server.status()["trainers"] if trainer["name"] == "peer"]


def test_requests_out_of_range_are_refused_by_id(peer):
    peer.greet()
    for wrong, problem in [
        (request([]), "1 to 65,536 positions"),
        (request(range(MAX_BATCH + 1), [0] * (MAX_BATCH + 1)), "1 to 65,536 positions"),
        (request([0, 1], [0]), "as many indices"),
        (Request(0, 0, 0, bytes(9), bytes(9)), "1 to 65,536 positions"),
        (request([-1], [0]), "must rise"),
        (request([2**31], [0]), "must rise"),
        (request([1, 1]), "must rise"),
        (request([0, 2**62, 1], [0, 0, 0]), "must rise"),
        (request([0], [-1]), "from 0 to 99"),
        (request([0], [100]), "from 0 to 99"),
        (request([0], epoch=-1), "epoch"),
        (request([0], epoch=2**31), "epoch"),
        (request([0], field="../secret"), "no field"),
    ]:
        refusal = peer.ask(wrong)
        assert (refusal.code, refusal.id) == ("invalid", 0) and problem in refusal.message
    assert isinstance(peer.ask(request([2**31 - 1], [99], epoch=2**31 - 1, seed=2**64 - 1)), Batch)


def test_garbage_draws_at_most_an_answer(peer):
    @settings(max_examples=250)
    @given(GARBAGE, st.lists(st.binary(max_size=4), max_size=2))
    def check(header, frames):
        assert isinstance(peer.greet(), Welcome)
        peer.socket.send_multipart([header, *frames])
        peer.send(Bye())
        peer.send(Cancel(0))
        answers = list(
            itertools.takewhile(lambda a: getattr(a, "code", "") != "hello", iter(peer.receive, None))
        )
        assert len(answers) <= 1

    check()


def test_any_well_formed_request_is_answered_in_full_or_refused(peer):
    peer.greet()
    numbers = st.integers(0, 99) | st.integers(-(2**63), 2**63 - 1)

    @settings(max_examples=150)
    @given(
        st.lists(st.tuples(numbers, numbers), max_size=3),
        INTEGERS,
        INTEGERS,
        st.just(0) | INTEGERS,
        st.floats(),
    )
    def check(keys, number, seed, epoch, waited):
        positions, indices = [key[0] for key in keys], [key[1] for key in keys]
        answer = peer.ask(request(positions, indices, number, seed, epoch, waited=waited))
        valid = keys and positions == sorted(set(positions)) and all(0 <= i < 100 for i in indices)
        assert answer.id == number
        if valid and all(0 <= value < 2**31 for value in (epoch, *positions)):
            assert sum(run.count for run in answer.runs) == len(keys)
        else:
            assert answer.code == "invalid"

    check()


def test_nothing_is_served_before_hello_or_after_bye(peer):
    assert [peer.ask(message).code for message in (request([0]), Confirm(0), Cancel(0))] == ["hello"] * 3
    peer.greet()
    peer.send(Confirm(5))
    peer.send(Cancel(5))
    assert answers_so_far(peer) == []
    peer.send(Bye())
    assert peer.ask(request([0])).code == "hello"


def test_an_oversized_frame_ends_that_connection_alone(peer, target):
    peer.greet()
    peer.socket.send(bytes(MAX_REQUEST_BYTES + 1))
    wait_until(lambda: not held(target))


def test_a_client_that_never_reads_is_held_to_its_allowance(peer, target):
    with Peer(target.address, {zmq.RCVHWM: 1}) as deaf:
        deaf.greet("large")
        for number in range(MAX_PENDING + 10):
            deaf.send(request(range(10), id=number, epoch=number))
        deaf.send(request([0], id=MAX_PENDING - 1))
        wait_until(lambda: held(target)[0] >= ALLOWANCE)
        for _ in range(20):
            assert held(target)[0] <= ALLOWANCE + 1.01 * BATCH_BYTES
        problems = set()
        while "its id is in use." not in problems:
            problems.add(getattr(deaf.receive(), "message", "").partition(": ")[2])
        assert f"{MAX_PENDING} are waiting already." in problems
    wait_until(lambda: not held(target))


def test_batches_of_small_frames_count_against_the_allowance_too(peer, target):
    with Peer(target.address, {zmq.RCVHWM: 1}) as deaf:
        deaf.greet("train")
        for number in range(300):
            deaf.send(request(range(20), id=number, epoch=number))
        wait_until(lambda: held(target)[0] >= ALLOWANCE)
        assert held(target)[0] < ALLOWANCE + 200_000
    wait_until(lambda: not held(target))


def test_the_server_names_both_versions(peer):
    peer.socket.send(msgpack.packb([2, "Hello", {"new": 1}]))
    assert "version 2 and this side version 1" in peer.receive().message


@pytest.mark.parametrize(
    ("answer", "problem"),
    [(msgpack.packb([2, "Refusal", {}]), "version 2 and this side version 1"), (b"HTTP/1.1", "Cannot talk")],
)
def test_the_trainer_refuses_a_server_that_it_cannot_understand(answer, problem):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as mock, ThreadPoolExecutor(1) as pool:
        port = mock.bind_to_random_port("tcp://127.0.0.1")
        length = pool.submit(len, RemoteDataset(f"tcp+plain://127.0.0.1:{port}", batch_size=1, timeout=30))
        mock.send_multipart([mock.recv_multipart()[0], answer])
        with pytest.raises(LoaderError, match=problem):
            length.result()


def test_what_only_a_server_sends_is_refused(peer):
    peer.socket.send_multipart(encode(Batch(0, [])))
    assert peer.receive().code == "invalid"
