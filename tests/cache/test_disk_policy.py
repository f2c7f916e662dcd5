"""What the disk tier keeps and when it is read, with a made-up clock."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader_server.cache.disk.pacing import Pacer
from loader_server.cache.disk.space import Ledger, Refusal, limit

GB = 10**9
SIZE, LIMIT = 500_000, 500_000 * 1000


@given(st.sampled_from(["auto", GB, 10**5 * GB]), *[st.integers(0, 1000 * GB)] * 3)
def test_the_limit_leaves_a_reserve_and_does_not_move_as_the_cache_fills(setting, used, free, others):
    total = used + free + others
    most = limit(setting, used, free, total)
    assert most == limit(setting, 0, used + free, total)
    assert most <= ((used + free) // 2 if setting == "auto" else setting)
    assert most == 0 or used + free - most >= min(total // 10 - 1, 10 * GB)


class Simulation:
    def __init__(self):
        self.ledger, self.places, self.now, self.written = Ledger(), {}, 10.0**9, 0

    def epoch(self, names, seconds=0.001, repeats=1, step=0.05):
        hits = 0
        for name in random.Random(self.now).sample(names, len(names)):
            for _ in range(repeats):
                self.now += step
                if self.places.get(name) in self.ledger.segments:
                    self.ledger.credit({self.places[name]: seconds}, self.now)
                    hits += 1
                elif self.ledger.room(LIMIT) >= SIZE:
                    if seconds < self.ledger.least_worth(self.now) * SIZE:
                        continue
                    self.written += 1
                    self.places[name] = self.ledger.append(SIZE, 1, LIMIT, self.written, self.now)[0]
                else:
                    self.ledger.refuse([Refusal(name * 0x9E3779B1 % 2**32, SIZE, seconds)], self.now)
        return hits


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_dataset_larger_than_the_cache_does_not_churn_it(repeats):
    cache = Simulation()
    for _ in range(5):
        cache.epoch(range(3000), repeats=repeats)
    assert cache.written < 1200


@pytest.mark.parametrize("step", [0.05, 5])
def test_a_new_dataset_replaces_one_that_is_no_longer_read(step):
    cache = Simulation()
    cache.epoch(range(2000))
    hits = [cache.epoch(range(5000, 5800), step=step) for _ in range(7)]
    assert hits[-1] == 800


def test_what_saves_more_for_each_byte_wins():
    cache = Simulation()
    for _ in range(8):
        cheap, dear = cache.epoch(range(1000)), cache.epoch(range(5000, 5600), seconds=0.02)
    assert dear == 600 and cheap > 250


def test_a_month_without_use_ends_a_segment():
    cache = Simulation()
    cache.epoch(range(100))
    cache.ledger.trim(LIMIT, cache.now + 29 * 86_400)
    assert cache.ledger.entries == 100
    cache.ledger.trim(LIMIT, cache.now + 31 * 86_400)
    assert cache.ledger.entries == 0


def seconds_for_each_sample(bytes_per_second, decode=0.0014, hit=0.0003, size=370_000):
    """A worker that reads on demand, from a disk that also finishes the reads that were given up."""
    pacer, now, free_at, service = Pacer(), 0.0, 0.0, size / bytes_per_second
    for _ in range(5000):
        done = False
        if pacer.should_read(size, decode, int(max(0, free_at - now) * bytes_per_second), 0):
            free_at = max(free_at, now) + service
            pacer.reads.learn(size, service)
            done, waited = free_at - now <= pacer.patience(decode), min(free_at - now, pacer.patience(decode))
            pacer.settle(waited, decode * done, ahead=False)
            now += waited
        now += hit if done else decode
    return now / 5000


@pytest.mark.parametrize("speed", [5e6, 5e7, 2e8, 3e8, 5e8])
def test_no_disk_is_so_slow_that_it_costs_more_than_a_few_percent(speed):
    assert seconds_for_each_sample(speed) < 0.0014 / 0.95


def test_a_fast_disk_serves_everything():
    assert seconds_for_each_sample(2e9) == pytest.approx(0.0003 + 370_000 / 2e9)


@pytest.mark.parametrize(("computing", "goes_on"), [(1.0, False), (0.4, True)])
def test_waiting_costs_less_on_a_core_that_others_use(computing, goes_on):
    pacer = Pacer()
    for _ in range(500):
        pacer.note_work(computing * 0.001, 0.001)
        pacer.settle(0.0006, 0.0014, ahead=True)
    assert (pacer.credit > 0) == goes_on


def test_a_disk_that_the_files_saturate_is_left_to_them():
    pacer = Pacer()
    for _ in range(300):
        pacer.note_file(100_000, 0.004)
        pacer.reads.learn(370_000, 0.01)
        pacer.writes.learn(2_000_000, 0.08)
    assert not pacer.should_read(370_000, 0.0014, 0, 1.0) and not pacer.should_write()
    for _ in range(300):
        pacer.note_file(100_000, 0.00002)
    assert pacer.should_read(370_000, 0.0014, 0, 1.0) and pacer.should_write()
