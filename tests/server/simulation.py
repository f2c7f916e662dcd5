"""The real scheduler, window and arena among simulated workers and trainers, checked after each event."""

import itertools
from collections import Counter

import numpy as np

from loader_protocol.messages import Batch, DatasetInfo, Request
from loader_protocol.samples import Run
from loader_server.pipeline.results import DatasetSummary
from loader_server.server.scheduler import Compute, Free, Reply, Scheduler, Verify
from loader_server.server.state import Client
from loader_server.workers.arena import Arena
from loader_server.workers.messages import INDEX_BITS, INDEX_MASK, Done

SAMPLE_BYTES = 100_000
ARENA_BYTES = 1 << 40


class Simulation:
    """A sample is its own (seed and parameters, epoch, key), so an answer shows what it was made from."""

    def __init__(self, window, workers=2, size=1000, max_batch_bytes=1 << 60, checked=True):
        self.arena = Arena(ARENA_BYTES)
        self.scheduler = Scheduler(window, workers, max_batch_bytes)
        self.workers = workers
        self.size = size
        self.checked = checked
        self.bytes_of = lambda index: SAMPLE_BYTES
        self.seconds = {}
        """Of one sample, by dataset. The default makes chunks of at most five."""
        self.bad = set()
        self.misses = 1
        self.edits = 0
        """How often all files have been rewritten. A sample shows the count at which its making began."""
        self.began, self.rechecking, self.epoch_began = {}, [], {}
        self.clients, self.computing, self.unsent = [], [], []
        self.slabs = {}
        self.asked, self.answers = {}, {}
        self.made = Counter()
        self._ids = itertools.count()

    @property
    def chunks(self):
        return self.slabs.keys()

    def join(self, allowance=1 << 40, dataset="train", identity=None):
        summary = DatasetSummary(DatasetInfo(dataset, self.size, *"fcrl"), identity=identity or dataset)
        self.clients.append(Client("trainer", dataset, summary, allowance))
        return self.clients[-1]

    def ask(
        self,
        client,
        positions,
        epoch=0,
        seed=0,
        speculative=False,
        order=lambda position: position,
        params="",
        **fields,
    ):
        keys = [position << INDEX_BITS | order(position) for position in positions]
        request = Request(next(self._ids), seed, epoch, b"", b"", guess=speculative, **fields)
        if self.epoch_began.get(client, (None,))[0] != epoch:
            self.epoch_began[client] = epoch, self.edits
        self.asked[request.id] = (
            client,
            [(seed + 100 * len(params), epoch, key) for key in keys],
            self.epoch_began[client][1],
        )
        self.scheduler.request(client, request, keys, params)
        self.settle()
        return request.id

    def cancel(self, number):
        self.scheduler.cancel(self.asked.pop(number)[0], number)
        self.settle()

    def leave(self, client):
        self.asked = {number: entry for number, entry in self.asked.items() if entry[0] is not client}
        self.scheduler.leave(client)
        self.settle()

    def finish(self, chunk):
        self.computing.remove(chunk)
        group, indices = chunk.group, [key & INDEX_MASK for key in chunk.keys]
        size = sum(map(self.bytes_of, indices))
        samples = np.array([(group.seed + 100 * len(group.params), chunk.epoch, key) for key in chunk.keys])
        parts = np.array_split(samples, min(2, len(samples)))
        runs = [Run(len(part), arrays=[memoryview(part.tobytes())]) for part in parts]
        errors = {row: f"bad {index}" for row, index in enumerate(indices) if index in self.bad}
        slab = self.slabs[chunk]
        self.slabs[chunk] = self.arena.shrink(slab, min(size, slab.stop - slab.start))
        seconds = self.seconds.get(chunk.payer.dataset, 0.0195) * len(indices)
        self.made[chunk.payer.dataset] += len(indices)
        self.scheduler.finish(chunk, Done([], size=size, seconds=seconds, misses=self.misses), runs, errors)
        self.settle()

    def lose(self, chunk, fault="", seconds=0.0):
        self.computing.remove(chunk)
        self.scheduler.lose(chunk, fault, seconds)
        self.settle()

    def recheck(self):
        chunk, pass_count, edits = self.rechecking.pop(0)
        self.scheduler.verified(chunk, pass_count, self.began[chunk] == edits)
        self.settle()

    def send(self, reply):
        self.unsent.remove(reply)
        self.scheduler.sent(reply)
        self.settle()

    def run(self, frozen=()):
        """Until nothing more can happen. Frozen clients read nothing."""
        while True:
            if reply := next((reply for reply in self.unsent if reply.job.client not in frozen), None):
                self.send(reply)
            elif self.rechecking:
                self.recheck()
            elif self.computing:
                self.finish(self.computing[0])
            else:
                return

    def settle(self):
        def room(job):
            return min(1, self.workers - len(self.computing)) if self.computing else self.workers

        for instruction in self.scheduler.instructions(room):
            match instruction:
                case Compute(chunk):
                    self.began[chunk] = self.edits
                    self.slabs[chunk] = self.arena.lend(chunk.size + 1)
                    self.computing.append(chunk)
                case Verify(_, chunks, pass_count):
                    self.rechecking += [(chunk, pass_count, self.edits) for chunk in chunks]
                case Free(chunk):
                    assert chunk not in self.computing and not chunk.pins, "a slab in use was taken back"
                    self.arena.take_back(self.slabs.pop(chunk))
                case Reply():
                    self._check_answer(instruction)
                    self.unsent.append(instruction)
        if self.checked:
            self._check_accounts()

    def _check_answer(self, reply):
        message = self.answers[reply.message.id] = reply.message
        client, samples, edits = self.asked.pop(message.id)
        assert reply.job.client is client
        bad = {f"bad {key & INDEX_MASK}" for _, _, key in samples if key & INDEX_MASK in self.bad}
        if isinstance(message, Batch):
            assert not bad
            assert all(self.began[chunk] >= edits for chunk in reply.job.chunks), "a sample is out of date"
            assert sum(run.count for run in message.runs) == len(samples)
            assert b"".join(run.arrays[0] for run in message.runs) == np.array(samples).tobytes()
        elif message.code == "sample":
            assert message.message in bad

    def _check_accounts(self):
        jobs = [job for client in self.clients for job in client.jobs.values()]
        assert {job.id for job in jobs} == self.asked.keys()
        jobs += [reply.job for reply in self.unsent]
        holds = [(job.client, chunk) for job in jobs for chunk in {span.chunk for span in job.spans}]
        pins = Counter(chunk for _, chunk in holds) + Counter(chunk for chunk, *_ in self.rechecking)
        assert pins.keys() <= self.chunks, "an answer points into a slab that was taken back"
        assert all(chunk.pins == pins[chunk] for chunk in self.chunks)
        kept = self.chunks - pins.keys() - {*self.computing}
        assert sum(chunk.size for chunk in kept) <= self.scheduler.window.used <= self.scheduler.window.limit
        slabs = sorted((slab.start, slab.stop) for slab in self.slabs.values())
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(slabs)), "a slab is lent twice"
        for client in self.clients:
            assert client.held == sum(chunk.size for holder, chunk in holds if holder is client)
            assert client.unsent == sum(reply.job.client is client for reply in self.unsent)
            if client.jobs and not client.unsent:
                assert self.computing or self.rechecking, (
                    "a client that has read all its answers waits for nothing"
                )
            for epoch, table in (item for group in client.groups for item in group.tables.items()):
                assert all(chunk in self.chunks and chunk.epoch == epoch for chunk in table.values())

    def close(self):
        """Everything is answered, and everything is given back."""
        self.run()
        assert not self.asked
        for client in self.clients:
            assert (client.held, client.unsent) == (0, 0)
            self.leave(client)
        assert (self.scheduler.window.used, self.slabs) == (0, {})
        assert self.arena.lend(ARENA_BYTES) == slice(0, ARENA_BYTES)
