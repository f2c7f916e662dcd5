"""Killed processes, interrupts, and strangers."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import zmq
from torch.utils import data

from loader_client import LoaderError, RemoteDataset, SampleError
from loader_protocol.addresses import dataloader_socket
from loader_protocol.dealer import Dealer
from loader_protocol.messages import Beat, Fetch, Hello, Request
from loader_server import DataLoader
from tests.dataloader.examples import Calls, Noisy, Stream, die_once, mark_worker, plain, server_of
from tests.kit import alive, wait_until


def noisy(kind, **options):
    torch.manual_seed(3)
    return kind(Noisy(60, 20_000), 2, shuffle=True, num_workers=2, worker_init_fn=mark_worker, **options)


def brief(batches):
    return [plain({**batch, "x": batch["x"].sum(1)}) for batch in batches]


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["server", "fork server", "worker"])
def test_a_killed_process_costs_only_time(depth):
    stock = noisy(data.DataLoader, persistent_workers=True)
    expected = brief(stock) + brief(stock)
    loader = noisy(DataLoader, persistent_workers=True)

    def kill(batches):
        process = server_of(batches)
        for _ in range(depth):
            process = wait_until(process.children)[0]
        process.kill()
        wait_until(lambda: not alive(process))

    batches = iter(loader)
    seen = brief(itertools.islice(batches, 7))
    kill(batches)
    seen += brief(batches)
    kill(batches)  # Between two passes.
    assert seen + brief(loader) == expected


def test_a_batch_that_always_crashes_is_an_error_and_the_pass_goes_on():
    batches = iter(DataLoader(Calls(4, lambda index: os._exit(1) if index == 1 else index), num_workers=1))
    assert next(batches) == 0
    with pytest.raises(SampleError, match=r"Calls: the batch of \[1\] crashed its worker 4 times"):
        next(batches)
    assert list(batches) == [2, 3]


def test_a_lost_worker_of_a_stream_is_a_clear_error_and_the_next_pass_is_whole(tmp_path):
    class Dying(Stream):
        def __iter__(self):
            for index in range(6):
                if index == 3:
                    die_once(tmp_path / "died")
                yield index

    loader, seen = DataLoader(Dying(), None, persistent_workers=True), []
    with pytest.raises(SampleError, match="worker 0 was lost, and with it its place in the IterableDataset"):
        seen.extend(loader)
    assert seen == [0, 1, 2] and list(loader) == list(range(6))


def test_a_lost_server_of_a_stream_is_an_error_too():
    batches = iter(DataLoader(Stream(50), num_workers=1))
    next(batches)
    server_of(batches).kill()
    with pytest.raises(SampleError, match="its place in the IterableDataset"):
        list(batches)


def test_after_ctrl_c_the_pass_goes_on_and_so_does_the_next(tmp_path):
    def sample(index):
        if index == 2:
            wait_until((tmp_path / "go").exists)
        return index

    def interrupt(thread=threading.get_ident()):  # noqa: B008
        wait_until(lambda: sys._current_frames()[thread].f_code.co_name == "receive")
        signal.pthread_kill(thread, signal.SIGINT)

    loader = DataLoader(Calls(6, sample), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    assert [next(batches), next(batches)] == [0, 1]
    wait_until(lambda: batches._collect(0.01) or len(batches._connection.unanswered) == 2)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            next(batches)
    finally:
        signal.signal(signal.SIGINT, before)
    (tmp_path / "go").touch()
    assert [next(batches) for _ in range(4)] == [2, 3, 4, 5] and list(loader) == list(range(6))


def test_a_dropped_iterator_lets_its_workers_finish_their_batch_and_leaves_nothing(tmp_path):
    def sample(index):
        (tmp_path / f"began-{index}").touch()
        wait_until((tmp_path / "go").exists)
        (tmp_path / f"ended-{index}").touch()

    batches = iter(DataLoader(Calls(6, sample), None, num_workers=1))
    wait_until((tmp_path / "began-0").exists)
    processes = [server_of(batches), *server_of(batches).children(recursive=True)]
    threading.Timer(0.2, (tmp_path / "go").touch).start()
    del batches
    assert (tmp_path / "ended-0").exists() and len(processes) == 3
    wait_until(lambda: not any(map(alive, processes)))
    assert not list(dataloader_socket("").parent.glob("dl-*"))


def test_an_iterator_in_a_cycle_of_garbage_ends_its_server():
    cycle = [iter(DataLoader(range(9), num_workers=1))]
    cycle.append(cycle)
    server = server_of(cycle[0])
    del cycle
    gc.collect()
    assert not alive(server)


TRAINER = """
import signal, threading, time
from loader_server import DataLoader
signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
loader, made = DataLoader(range(9), num_workers=2, collate_fn=lambda _: time.sleep(1000)), []
thread = threading.Thread(target=lambda: made.append(iter(loader)))
thread.start(), thread.join()
print("ready", flush=True)
time.sleep(1000)
"""


def test_only_the_trainer_handles_signals_and_nothing_outlives_its_sigkill(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    environment = {**os.environ, "LOADER_SERVER_SOCKET_DIR": str(folder)}
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER], stdout=subprocess.PIPE, env=environment
    ) as trainer:
        try:
            assert trainer.stdout.readline() == b"ready\n"
            family = psutil.Process(trainer.pid).children(recursive=True)
            for process in (*family, trainer):
                process.send_signal(signal.SIGUSR1)
            assert trainer.stdout.readline() == b"handled\n"
            assert len(family) == 5 and all(map(alive, family))
        finally:
            trainer.kill()
        assert trainer.stdout.read() == b""
    wait_until(lambda: not any(map(alive, family)))
    assert list(folder.glob("*/*")) == []


def test_the_socket_of_a_server_that_died_with_its_trainer_is_cleared_away():
    path = dataloader_socket("dead")
    path.touch()
    path.with_suffix(".lock").write_text("123\n")
    list(DataLoader(range(1), num_workers=1))
    assert not path.exists() and not path.with_suffix(".lock").exists()


def answers(address, *messages):
    with zmq.Context() as context, contextlib.closing(Dealer(context)) as dealer:
        dealer.connect(address, None)
        for message in messages:
            dealer.send(message)
        received = (
            dealer.receive() for _ in itertools.takewhile(dealer.socket.poll, itertools.repeat(20_000))
        )
        return list(
            itertools.islice((each for each in received if not isinstance(each, Beat)), len(messages))
        )


def test_only_a_dataloaders_own_server_takes_a_fetch_and_only_from_its_parent(server):
    fetch = Request(0, 0, 0, bytes(8), bytes(8), fetch=Fetch(0, b"not loaded"))
    assert answers(server.address, Hello("train", returning=True), fetch)[1].code == "invalid"
    batches = iter(DataLoader(range(3), None, num_workers=1))
    address = batches._connection._server.address
    refusals = answers(address, Hello(returning=True, secret=bytes(16)), fetch)
    assert [refusal.code for refusal in refusals] == ["dataset", "hello"]
    with pytest.raises(LoaderError, match="serves only the process that started it"):
        len(RemoteDataset(address, batch_size=1))
    assert list(batches) == [0, 1, 2]
