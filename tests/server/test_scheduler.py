import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_protocol.messages import Batch
from loader_server.workers.messages import INDEX_MASK
from tests.server.simulation import SAMPLE_BYTES, Simulation

ORDERS = [lambda position: position, lambda position: position - position % 3]
EVENTS = {"ask": 6, "finish": 8, "send": 3, "lose": 1, "cancel": 1, "confirm": 1, "leave": 0.2, "resize": 0.2}
EVENTS |= {"edit": 0.5, "recheck": 4}
MOST_KEYS = 12


def happen(simulation, draw, clients):
    [event] = draw.choices(list(EVENTS), list(EVENTS.values()))
    client = draw.choice(clients)
    if event == "ask":
        start, stride = draw.randrange(20), draw.choice([1, 1, 1, 2])
        positions = range(start, start + stride * draw.randint(1, MOST_KEYS), stride)
        epoch, seed, speculative, order, params = (draw.random() < 0.15 for _ in range(5))
        repeats = {"repeats": 3, "stride": stride} if draw.random() < 0.3 else {}
        simulation.ask(
            client, positions, int(epoch), int(seed), speculative, ORDERS[order], "x" * params, **repeats
        )
    elif event == "finish" and simulation.computing:
        simulation.finish(draw.choice(simulation.computing))
    elif event == "lose" and simulation.computing:
        simulation.lose(draw.choice(simulation.computing), draw.choice(["", "crashed"]))
    elif event == "send" and simulation.unsent:
        simulation.send(draw.choice(simulation.unsent))
    elif event == "cancel" and simulation.asked:
        simulation.cancel(draw.choice(list(simulation.asked)))
    elif event == "confirm" and client.jobs:
        simulation.scheduler.confirm(client, draw.choice(list(client.jobs)))
    elif event == "edit":
        simulation.edits += 1
    elif event == "recheck" and simulation.rechecking:
        simulation.recheck()
    elif event == "leave":
        simulation.leave(client)
        clients[clients.index(client)] = simulation.join(client.allowance)
    elif event == "resize":
        simulation.scheduler.resize_window(draw.randrange(30 * SAMPLE_BYTES))
        simulation.settle()


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    window=st.sampled_from([0, 7, 30, 1000]),
    allowances=st.lists(st.sampled_from([0, 1, 10, 1000]), min_size=1, max_size=4),
    workers=st.integers(1, 4),
    bad=st.sets(st.integers(0, 40), max_size=2),
    ragged=st.booleans(),
)
def test_any_run_of_events_keeps_the_invariants(seed, window, allowances, workers, bad, ragged):
    simulation, draw = Simulation(window * SAMPLE_BYTES, workers), random.Random(seed)
    simulation.bad = bad
    if ragged:
        simulation.bytes_of = lambda index: SAMPLE_BYTES // (1 + index % 4)
    clients = [simulation.join(allowance * SAMPLE_BYTES) for allowance in allowances]
    for _ in range(120):
        happen(simulation, draw, clients)
    simulation.close()


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), allowance=st.integers(0, 40), window=st.integers(0, 40))
def test_a_client_that_asks_and_never_reads_holds_its_allowance_and_one_batch(seed, allowance, window):
    simulation, draw = Simulation(window * SAMPLE_BYTES), random.Random(seed)
    first, client = simulation.join(), simulation.join(allowance * SAMPLE_BYTES)
    simulation.ask(first, [999])
    simulation.run()
    numbers = [
        simulation.ask(client, range(20 * step, 20 * step + 20), speculative=True) for step in range(20)
    ]
    for number in reversed(numbers):  # Each confirmation overtakes a request that is half made.
        if number in client.jobs and simulation.computing:
            simulation.scheduler.confirm(client, number)
            simulation.finish(draw.choice(simulation.computing))
        assert client.held <= (allowance + 20) * SAMPLE_BYTES
    simulation.run(frozen=[client])
    assert allowance * SAMPLE_BYTES <= client.held <= (allowance + 20) * SAMPLE_BYTES
    assert sum(chunk.size for chunk in simulation.chunks) <= (window + allowance + 20) * SAMPLE_BYTES
    simulation.close()


def test_the_next_batch_is_admitted_whatever_others_hold():
    simulation = Simulation(window=0)
    hoarder, rank = simulation.join(allowance=50 * SAMPLE_BYTES), simulation.join(allowance=1)
    for step in range(10):
        simulation.ask(hoarder, range(20 * step, 20 * step + 20))
    simulation.run(frozen=[hoarder])
    number = simulation.ask(rank, range(500, 600))
    simulation.run(frozen=[hoarder])
    assert isinstance(simulation.answers[number], Batch) and hoarder.jobs
    simulation.close()


def test_equal_keys_are_made_once_whatever_the_batch_size():
    simulation = Simulation(window=0)
    for size in (7, 20, 140):
        client = simulation.join()
        for start in range(0, 140, size):
            simulation.ask(client, range(start, start + size))
    simulation.close()
    assert simulation.made["train"] == 140
    assert sum(answer.shared for answer in simulation.answers.values()) == 280


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"epoch": 1}, {"params": "x"}, {"order": lambda position: position + 1}]
)
def test_other_keys_are_not_shared(other):
    simulation = Simulation(window=1 << 30)
    simulation.ask(simulation.join(), range(20))
    simulation.ask(simulation.join(), range(20), **other)
    simulation.close()
    assert simulation.made["train"] == 40


@pytest.mark.parametrize(("name", "identity", "made"), [("copy", "train", 20), ("train", "other", 40)])
def test_samples_are_shared_by_identity_and_not_by_name(name, identity, made):
    simulation = Simulation(window=0)
    simulation.ask(simulation.join(), range(20))
    simulation.ask(simulation.join(dataset=name, identity=identity), range(20))
    simulation.close()
    assert simulation.made.total() == made


def test_worker_time_is_split_evenly_whatever_is_asked_and_whenever():
    simulation = Simulation(window=0, size=10**6, checked=False)
    simulation.seconds = {"greedy": 0.005, "costly": 0.05, "late": 0.01}
    greedy, costly, late = (simulation.join(dataset=name) for name in simulation.seconds)
    for step in range(30):
        simulation.ask(greedy, range(500 * step, 500 * step + 500))
    simulation.ask(costly, range(2000))
    for _ in range(300):
        simulation.finish(simulation.computing[0])
    before = simulation.made.copy()
    simulation.ask(late, range(5000))
    for _ in range(150):
        simulation.finish(simulation.computing[0])
    spent = [(simulation.made[name] - before[name]) * cost for name, cost in simulation.seconds.items()]
    assert max(spent) < 1.15 * min(spent)


@pytest.mark.parametrize("outcome", ["failure", "hang"])
def test_work_that_fails_or_hangs_is_charged(outcome):
    simulation = Simulation(window=0, workers=1, size=10**6, checked=False)
    simulation.seconds, simulation.bad = {"sick": 0.5, "well": 0.01}, set(range(1000))
    sick, well = simulation.join(dataset="sick"), simulation.join(dataset="well")
    for index in range(100):
        simulation.ask(sick, [index])
    simulation.ask(well, range(1000, 60_000))
    for _ in range(20):
        while simulation.computing[0].payer is well:
            simulation.finish(simulation.computing[0])
        if outcome == "hang":
            simulation.lose(simulation.computing[0], "hung", 0.5)
        else:
            simulation.finish(simulation.computing[0])
    assert 9 <= simulation.made["well"] * 0.01 <= 11


@pytest.mark.parametrize(("edits", "made"), [(0, 20), (1, 40)])
def test_a_later_trainer_shares_finished_samples_unless_their_files_have_changed(edits, made):
    simulation = Simulation(window=1 << 30)
    simulation.ask(simulation.join(), range(20))
    simulation.run()
    simulation.edits += edits
    simulation.ask(simulation.join(), range(20))
    simulation.close()
    assert simulation.made["train"] == made


def test_speculative_requests_go_last_until_they_are_confirmed():
    simulation = Simulation(window=0, workers=1)
    one, other = simulation.join(), simulation.join()
    speculative = simulation.ask(one, range(50), epoch=1, speculative=True)
    needed = [simulation.ask(one, range(50)), simulation.ask(other, range(100, 300))]
    while needed[0] not in simulation.answers:
        simulation.finish(simulation.computing[0])
    for _ in range(10):
        simulation.finish(simulation.computing[0])
    assert one.jobs[speculative].planned == 1  # What the idle worker took before anything else was asked.
    simulation.scheduler.confirm(one, speculative)
    simulation.close()
    assert list(simulation.answers) == [needed[0], speculative, needed[1]]


def test_a_cancelled_request_costs_only_what_was_begun():
    simulation = Simulation(window=0)
    simulation.cancel(simulation.ask(simulation.join(), range(500)))
    simulation.close()
    assert simulation.made["train"] == simulation.workers


@pytest.mark.parametrize("requests", [1, 4])
def test_prefetched_work_spreads_over_all_workers_however_cheap_it_is(requests):
    simulation = Simulation(window=0, workers=8)
    simulation.seconds["train"] = 1e-6
    simulation.ask(client := simulation.join(), [0])
    simulation.run()
    for epoch in range(requests):
        simulation.ask(client, range(1, 65), epoch)
    while len(simulation.asked) == requests > 1:
        simulation.finish(simulation.computing[0])
    assert len(simulation.computing) == 8


def test_after_a_crash_each_suspect_goes_alone():
    simulation = Simulation(window=0, workers=1)
    simulation.ask(simulation.join(), range(21))
    simulation.finish(simulation.computing[0])
    suspects = simulation.computing[0].keys
    simulation.lose(simulation.computing[0], "crashed")
    for key in suspects:
        while simulation.computing[0].keys[0] < key:
            simulation.finish(simulation.computing[0])
        assert simulation.computing[0].keys == [key] != suspects
    simulation.close()


def test_a_batch_too_large_for_memory_is_refused_early():
    simulation = Simulation(window=0, max_batch_bytes=500 * SAMPLE_BYTES)
    number = simulation.ask(simulation.join(), range(501))
    simulation.close()
    assert "Lower batch_size" in simulation.answers[number].message
    assert simulation.made["train"] < 100


def test_one_huge_sample_does_not_get_batches_refused():
    simulation = Simulation(window=0, max_batch_bytes=500 * SAMPLE_BYTES)
    simulation.bytes_of = lambda index: SAMPLE_BYTES * (100 if index in (0, 70) else 1)
    client = simulation.join()
    for start in (0, 50, 100):
        simulation.ask(client, range(start, start + 50))
    simulation.close()
    assert all(isinstance(answer, Batch) for answer in simulation.answers.values())


def test_batches_that_each_have_their_own_params_are_shared():
    simulation = Simulation(window=1 << 30)
    for client in (simulation.join(), simulation.join()):
        for step in range(12):
            simulation.ask(client, range(5 * step, 5 * step + 5), params="x" * (step % 3))
            simulation.run()
    simulation.close()
    assert simulation.made["train"] == 60


@pytest.mark.parametrize(("ranks", "misses", "chunks_a_sample"), [(3, 1, 1), (3, 0, 3), (2, 1, 1)])
def test_copies_are_computed_together_while_there_is_a_decode_to_save(ranks, misses, chunks_a_sample):
    simulation = Simulation(window=1 << 30, workers=100)
    simulation.misses, clients = misses, [simulation.join() for _ in range(ranks)]
    simulation.ask(clients[0], [999], epoch=1)
    simulation.run()
    for rank, client in enumerate(clients):
        simulation.ask(client, range(rank, 12, ranks), order=lambda p: p // 3, repeats=3, stride=ranks)
    indices = [index for chunk in simulation.computing for index in {key & INDEX_MASK for key in chunk.keys}]
    assert sorted(indices) == sorted([*range(4)] * chunks_a_sample)
    simulation.close()


def test_copies_stop_for_ranks_that_use_another_server():
    simulation = Simulation(window=0, size=10**5, checked=False)
    client = simulation.join()
    for step in range(60):
        before = simulation.made["train"]
        simulation.ask(
            client, range(300 * step, 300 * step + 300, 3), order=lambda p: p // 3, repeats=3, stride=3
        )
        simulation.run()
    assert simulation.made["train"] - before == 100
    simulation.close()
