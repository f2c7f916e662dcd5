"""Joins the scheduler to the pool: lends slabs, hands out chunks, and takes in the results."""

import functools
from collections.abc import Collection

from loader_protocol.report import CacheReport
from loader_protocol.samples import Run
from loader_server.config.model import Config
from loader_server.pipeline.results import Failure
from loader_server.runtime import machine
from loader_server.runtime.logs import log
from loader_server.server.bad_samples import BadSamples
from loader_server.server.bindings import Bindings
from loader_server.server.scheduler import Scheduler
from loader_server.server.state import Chunk, Client, Job
from loader_server.server.window import Window
from loader_server.workers.arena import NO_SLAB, Arena
from loader_server.workers.balancer import Assignment
from loader_server.workers.messages import INDEX_MASK, Done, Recheck, Task
from loader_server.workers.pool import Pool

_WINDOW_SHARE = 0.1
_WINDOW_MOST = 4 << 30
_WINDOW_RESERVE = 0.15
"""Less than the memory cache leaves free, so that the cache gives way first."""
_BATCH_SHARE = 0.25
_SPARE_BYTES = 256 << 20
"""Free slabs keep their pages up to this, since fresh pages are slow."""
_SLAB_SLACK = 4096
_MAX_STRIKES = 4


class Dispatcher:
    def __init__(self, config: Config, workers: int) -> None:
        self.made, self.busy, self.cpu = 0, 0.0, 0.0
        self.cache = CacheReport()
        self.bad = BadSamples(config)
        self._config = config
        self._bindings = Bindings()
        total = machine.memory().total
        setting = config.settings.cache.window
        limit = 0 if setting == "auto" else min(setting, total // 2)
        if setting not in ("auto", limit):
            log.warning("cache.window is held to half of the memory, %s bytes.", f"{limit:,}")
        self.window = Window(limit, lambda chunk: self._arena.take_back(chunk.slab))
        self.pool = Pool(config, list(config.settings.datasets), workers, total + limit)
        self._arena = Arena(len(self.pool.arena.view))
        self.scheduler = Scheduler(self.window, workers, int(_BATCH_SHARE * total))
        self.tidy(())

    def hand_out(self) -> None:
        waiting_tiers: set[int] = set()

        def room(job: Job) -> int:
            """A job that must wait for a worker is not overtaken, or it might wait for ever."""
            trainer, balancer = job.client.trainer, self.pool.balancer
            if not self.pool.built or balancer.tier(trainer) in waiting_tiers:
                return 0
            free = balancer.room(trainer, self._bindings.of_job(job, self.pool.summaries[job.group.dataset]))
            if not free:
                waiting_tiers.add(balancer.tier(trainer))
            return free

        while chunk := self.scheduler.plan(room):
            self._assign(chunk)
        doubted: dict[tuple[str, str], list[Chunk]] = {}
        for chunk in self.scheduler.take_doubted() if self.pool.built else ():
            asker = chunk.waiters[0].client if chunk.waiters else chunk.payer
            doubted.setdefault((chunk.group.dataset, asker.trainer), []).append(chunk)
        for (dataset, trainer), chunks in doubted.items():
            self._recheck(dataset, trainer, chunks)

    def tidy(self, clients: Collection[Client]) -> None:
        """Follow the machine's free memory, and give back the workers and pages that nothing uses."""
        self._retire(clients)
        memory = machine.memory()
        if self._config.settings.cache.window == "auto":
            allowed = memory.allowance(self.window.used, _WINDOW_SHARE, _WINDOW_RESERVE)
            self.window.resize(min(allowed, _WINDOW_MOST))
        for start, stop in self._arena.take_surplus(min(_SPARE_BYTES, memory.free // 8) if clients else 0):
            self.pool.arena.give_back(start, stop)

    def _assign(self, chunk: Chunk) -> None:
        group = chunk.group
        chunk.slab = self._arena.lend(chunk.size + chunk.size // 2 * group.cost.ragged + _SLAB_SLACK)
        what = (
            group.dataset,
            group.field_name,
            group.seed,
            chunk.epoch,
            chunk.keys,
            chunk.pass_count,
            chunk.slab,
        )
        task = Task(*what, self.bad.among(group.dataset, chunk.keys), self._verdict(chunk))
        binding = self._bindings.of_chunk(chunk, self.pool.summaries[group.dataset])

        def give_to_another() -> None:
            slab, chunk.slab = chunk.slab, NO_SLAB  # The worker may yet write there.
            assignment.on_done = lambda done: self._arena.take_back(slab)
            assignment.on_lost = lambda fault, seconds: self._arena.take_back(slab)
            self.scheduler.lose(chunk, "", 0.0)

        done, lose = functools.partial(self._done, chunk), functools.partial(self.scheduler.lose, chunk)
        assignment = Assignment(task, chunk.payer.trainer, done, lose, give_to_another, binding)
        self.pool.assign(assignment)
        if binding is not None:
            self.pool.retire_surplus(self._bindings.wanted)

    def _recheck(self, dataset: str, trainer: str, chunks: list[Chunk]) -> None:
        """Chunks whose check is lost or held up are made anew."""
        pass_count, pending = self.scheduler.pass_count, list(chunks)

        def settle(answers: list[bool]) -> None:
            for chunk, current in zip(pending, answers, strict=False):
                self.scheduler.rechecked(chunk, pass_count, current and not chunk.errors)
            pending.clear()

        def fail(*cause: object) -> None:
            settle([False] * len(chunks))

        if dataset in self.pool.lost:
            fail()
            return
        task = Recheck(dataset, pass_count, [(chunk.keys, chunk.basis) for chunk in chunks])
        self.pool.assign(Assignment(task, trainer, settle, fail, fail))

    def _retire(self, clients: Collection[Client]) -> None:
        self._bindings.forget(clients, {worker.binding for worker in self.pool.balancer.workers})
        self.pool.retire_surplus(self._bindings.wanted)

    def _done(self, chunk: Chunk, done: Done) -> None:
        group, slab = chunk.group, self.pool.arena.view[chunk.slab]
        runs, errors, row, failed = [], {}, 0, 0
        for part in done.runs:
            if isinstance(part, Failure):
                if error := self.bad.judge(group.dataset, chunk.keys[row] & INDEX_MASK, part):
                    errors[row] = error
                runs.append(Run(1, bad=part.message))
                failed += 1
            else:
                arrays = [
                    slab[array] if isinstance(array, slice) else memoryview(array) for array in part.arrays
                ]
                runs.append(Run(part.samples, part.layout, arrays, part.values))
                if self.bad.count(group.dataset) and not group.field_name:
                    self.bad.mended(group.dataset, chunk.keys[row : row + part.samples])
            row += runs[-1].count
        chunk.slab = self._arena.shrink(chunk.slab, done.used)
        chunk.cached, chunk.basis = done.cached, done.basis
        group.cost.learn(done.seconds / row, -(-done.size // (row - failed)) if row > failed else None)
        self._count(0 if group.field_name else row, done)
        self.scheduler.finish(chunk, runs, errors, done.size, done.seconds)

    def _count(self, made: int, done: Done) -> None:
        self.made += made
        self.busy += done.seconds
        self.cpu += done.cpu
        self.cache.hits += done.hits
        self.cache.misses += done.misses
        self.cache.tile_hits += done.tile_hits

    def _verdict(self, chunk: Chunk) -> str:
        strikes, fault = chunk.group.strikes.get((chunk.epoch, chunk.keys[0]), (0, ""))
        if strikes < _MAX_STRIKES:
            return ""
        if fault == "crashed":
            return f"crashed its worker {strikes} times. Fix or remove it; the server's log shows where."
        timeout = self._config.settings.sample_timeout
        return f"hung its worker {strikes} times for {timeout:g} s. If it is only slow, raise sample_timeout."
