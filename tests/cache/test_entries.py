"""The memory cache's allocator and index: against a model, under other processes, and when full."""

import contextlib
import errno
import os
import random
import signal

import numpy as np
import psutil
import pytest

from loader_server.cache import entries, holder, usage
from loader_server.cache.entries import Entries, Facts
from loader_server.cache.memory import MemoryCache
from loader_server.decode.formats import open_reader
from loader_server.runtime import machine
from tests.kit import encoded, picture

MB = 1 << 20


def key_of(number):
    draw = random.Random(number).getrandbits
    return draw(64), draw(64)


def content(number, size):
    return random.Random(number).randbytes(size)


def put(index, number, size):
    index.put(key_of(number), Facts(1, size), content(number, size))


def read(index, number):
    entry = index.get(key_of(number))
    return entry and bytes(index.memory.view[entry[1] : entry[1] + entry[0].width])


def allocated(memory):
    return os.fstat(memory.file.descriptor).st_blocks * 512


@contextlib.contextmanager
def forked(work):
    if (pid := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    try:
        yield pid
    finally:
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


@pytest.fixture
def hold(monkeypatch):
    monkeypatch.setattr(holder, "_GOVERN_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        yield lambda setting: stack.enter_context(contextlib.closing(holder.hold_memory_cache(setting)))


@pytest.mark.parametrize("seed", range(12))
def test_it_behaves_as_a_dict_that_forgets_only_when_the_layout_changes(seed, monkeypatch):
    monkeypatch.setattr(entries, "_FIRST_BUCKETS", 2)
    rng = random.Random(seed)
    capacity = rng.choice([5000, 100_001, 3 * MB, 130 * MB + 5])
    index, model = Entries(MemoryCache(capacity)), {}
    memory, keys = index.memory, np.array([key_of(n) for n in range(80)], np.uint64)
    for _ in range(150):
        layout = memory.layout
        if rng.random() < 0.9:
            number, size = rng.randrange(80), int(2 ** rng.uniform(0, 18))
            fits = memory.has_room(size)
            put(index, number, size)
            if fits:
                model.setdefault(number, content(number, size))
        else:
            memory.set_limit(limit := rng.randint(0, 2 * memory.used))
            assert memory.used <= limit + limit // 32
            memory.set_limit(capacity)
        if memory.layout != layout:
            model = {number: data for number, data in model.items() if index.get(key_of(number))}
        facts, offsets = index.get_many(keys)
        found = {n: memory.view[at : at + facts[n, 1]].tobytes() for n, at in enumerate(offsets) if at}
        assert found == model
        assert memory.used == sum(64 + len(data) + -len(data) % 64 for data in model.values()) <= capacity
    assert [read(index, number) for number in range(80)] == list(map(model.get, range(80)))


@pytest.mark.parametrize("size", [700, 40_000, 600_000, 9 * MB])
def test_nearly_all_of_it_can_be_filled(size):
    index, data = Entries(MemoryCache(min(200 * size, 150 * MB) + MB)), bytes(size)
    for number in range(index.memory.capacity // size):
        index.put(key_of(number), Facts(1, size), data)
    assert index.memory.used > 0.8 * index.memory.capacity
    index.memory.set_limit(0)


def test_auto_gives_memory_back_and_fills_again_a_hundred_times(monkeypatch, hold):
    monkeypatch.setattr(machine, "memory", lambda: machine.MemoryInfo(16 * MB, free))
    free = 16 * MB
    held = hold("auto")
    memory, index = held.memory, Entries(held.memory)
    for lap in range(100):
        free = 16 * MB
        held.govern()
        assert memory.limit == 8 * MB
        data = content(lap, 200_000)
        for number in range(45):  # The same keys, which mostly get the same places again.
            index.put(key_of(number), Facts(1, len(data)), data)
        assert memory.used > 6 * MB and {read(index, number) for number in range(45)} == {data, None}
        free = 4 * MB - memory.used // 2
        held.govern()
        assert 2 * MB < memory.used <= memory.limit < 4 * MB
        free = 0
        held.govern()
        assert memory.used == 0 and not any(read(index, number) for number in range(45))
        assert not psutil.LINUX or allocated(memory) < 3 * MB


def test_readers_get_no_wrong_byte_while_others_write_free_and_are_killed():
    index, sizes = Entries(MemoryCache(MB)), [1000 + 997 * n for n in range(60)]
    memory, expected = index.memory, [content(n, size) for n, size in enumerate(sizes)]

    def churn():
        rng = random.Random(os.getpid())
        while True:
            number = rng.randrange(60)
            index.put(key_of(number), Facts(1, sizes[number]), expected[number])
            if rng.random() < 0.05:
                memory.set_limit(memory.used // 2)
                memory.set_limit(MB)

    for _ in range(10):
        memory.set_limit(MB)
        with forked(churn), forked(churn):
            good, began = 0, memory.generations.sum()
            while good < 300 or memory.generations.sum() < began + 300:
                layout, number = memory.layout, random.randrange(60)
                if (data := read(index, number)) and layout == memory.layout:
                    assert data == expected[number]
                    good += 1
    memory.set_limit(0)
    assert memory.used == 0


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_writer_that_stops_in_mid_entry_holds_up_nobody_and_spoils_nothing(fate):
    index = Entries(MemoryCache(MB))
    memory, write_at = index.memory, index.memory.write_at
    put(index, 1, 5000)

    def stop_half_way(offset, header, data):
        write_at(offset, header, data[:100])
        os.kill(os.getpid(), fate)
        return write_at(offset, header, data)

    def write():
        memory.write_at = stop_half_way
        put(index, 0, 5000)

    with forked(write) as pid:
        os.waitpid(pid, os.WUNTRACED)
        assert read(index, 0) is None
        memory.set_limit(0)
        memory.set_limit(MB)
        for number in range(2, 100):
            put(index, number, 5000)
        if fate == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
            assert os.waitpid(pid, 0)[1] == 0
            assert read(index, 0) == content(0, 5000)
    assert all(read(index, number) == content(number, 5000) for number in range(2, 100))


def test_of_two_writers_of_one_key_only_the_first_to_finish_keeps_it():
    index = Entries(MemoryCache(MB))
    write_at = index.memory.write_at

    def be_overtaken(*arguments):
        with forked(lambda: put(Entries(MemoryCache.attach(index.memory.file.descriptor)), 0, 6400)) as pid:
            assert os.waitpid(pid, 0)[1] == 0
        return write_at(*arguments)

    index.memory.write_at = be_overtaken
    put(index, 0, 6400)
    assert index.memory.used == 6464 and read(index, 0) == content(0, 6400)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has huge pages")
@pytest.mark.parametrize("has_pages", [True, False])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"format": "PNG"}])
def test_decoding_in_place_gives_the_same_bytes(options, has_pages, monkeypatch):
    def no_pages(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(MemoryCache, "has_huge_pages", True)
    if not has_pages:
        monkeypatch.setattr(os, "posix_fallocate", no_pages)
    index = Entries(MemoryCache(MB))
    for number, (size, mode) in enumerate(
        [((1, 1), "RGB"), ((33, 5), "RGB"), ((61, 97), "RGB"), ((40, 50), "L")]
    ):
        reader = open_reader(encoded(picture(*size).convert(mode), **options), True, MB)
        pixels = index.put_image(key_of(number), Facts(*size), reader, 1)
        facts, offset = index.get(key_of(number))
        assert np.array_equal(pixels, reader.whole()) and facts[:3] == pixels.shape
        assert index.memory.view[offset : offset + pixels.size] == pixels.tobytes()
        in_place = has_pages and options.keys() <= {"subsampling"}
        assert np.shares_memory(pixels, index.memory.view) == in_place


class Training:
    """Reads datasets of 10 kB entries through a cache with room for about 100, on a clock of its own."""

    def __init__(self, held, monkeypatch):
        self.held, self.index, self.rng, self.now = held, Entries(held.memory), random.Random(0), usage._now()
        monkeypatch.setattr(usage, "_now", lambda: self.now)

    def epoch(self, numbers, shuffle=True, repeats=1):
        """How many were found."""
        hits = 0
        for number in self.rng.sample(numbers, len(numbers)) if shuffle else numbers:
            self.now += 1000
            hits += bool(self.index.get(key_of(number)))
            for _ in range(repeats):
                self.index.put(key_of(number), Facts(1, 10_000), bytes(10_000))
            if self.rng.random() < 0.2:
                self.held.govern()
        return hits


@pytest.mark.parametrize("size", [105, 150, 500])
@pytest.mark.parametrize("order", [{}, {"shuffle": False}, {"repeats": 3}])
def test_a_full_cache_that_is_in_use_keeps_all_it_has(size, order, hold, monkeypatch):
    training = Training(hold(MB), monkeypatch)
    hits = [training.epoch(range(size), **order) for _ in range(8)]
    assert hits[0] == 0 and len(set(hits[1:])) == 1 and hits[1] > 85
    assert training.held.memory.layout == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [(range(200), range(200, 280)), (range(90), [*range(0, 90, 3), *range(100, 150)])],
    ids=["another dataset", "two thirds of the files rewritten"],
)
def test_entries_that_nobody_uses_give_way(before, after, hold, monkeypatch):
    training = Training(hold(MB), monkeypatch)
    training.epoch(before)
    hits = [training.epoch(after) for _ in range(12)]
    assert hits[1] < 60 and hits[-1] == len(after)


def test_a_full_cache_that_has_refused_an_entry_still_takes_a_smaller_one_and_all_once_emptied():
    memory, number = MemoryCache(1 << 20), 0
    index = Entries(memory)
    while memory.has_room(30_000):
        put(index, number := number + 1, 30_000)
    assert not memory.has_room(30_000) and memory.has_room(100)
    memory.set_limit(0)
    memory.set_limit(1 << 20)
    assert memory.has_room(30_000)
