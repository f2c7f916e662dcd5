"""Follows the scheduler's instructions with the pool: lends slabs, hands out chunks, and takes in results."""

import functools
from collections.abc import Collection

from loader_protocol.report import CacheReport, Profile
from loader_protocol.samples import Run
from loader_server.config.model import Config
from loader_server.pipeline.results import Failure
from loader_server.runtime import machine
from loader_server.runtime.logs import log
from loader_server.server.bad_samples import BadSamples
from loader_server.server.bindings import Bindings
from loader_server.server.passes import Passes
from loader_server.server.profiles import ProfileTotals
from loader_server.server.scheduler import Compute, Free, Reply, Scheduler, Verify
from loader_server.server.state import Chunk, Client, Job
from loader_server.workers.arena import NO_SLAB, Arena
from loader_server.workers.balancer import Assignment
from loader_server.workers.launcher import Launcher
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
_FETCHES_PER_WORKER = 8
_MAX_FAULTS = 4


class Dispatcher:
    def __init__(self, config: Config, workers: int, launcher: Launcher) -> None:
        self.made, self.busy, self.cpu = 0, 0.0, 0.0
        self.cache = CacheReport()
        self.profiles: dict[str, ProfileTotals] = {}
        self.bad = BadSamples(config)
        self._config = config
        self._bindings, self._passes = Bindings(), Passes()
        self._states: dict[int, bytes] = {}
        """By the worker's number."""
        total = machine.memory().total
        setting = config.settings.cache.window
        limit = 0 if setting == "auto" else min(setting, total // 2)
        if setting not in ("auto", limit):
            log.warning("cache.window is held to half of the memory, %s bytes.", f"{limit:,}")
        self.pool = Pool(config, list(config.settings.datasets), workers, total + limit, launcher)
        self._arena = Arena(len(self.pool.arena.view))
        self._slabs: dict[Chunk, slice] = {}
        self.scheduler = Scheduler(limit, workers, int(_BATCH_SHARE * total))
        self.tidy(())

    def hand_out(self) -> list[Reply]:
        """Gives the replies that are ready, for the caller to send."""
        waiting_tiers: set[int] = set()

        def room(job: Job) -> int:
            """A job that must wait for a worker is not overtaken, or it might wait for ever."""
            trainer, balancer = job.client.trainer, self.pool.balancer
            if not self.pool.built or balancer.tier(trainer) in waiting_tiers:
                return 0
            free = balancer.room(trainer, self._bindings.of_job(job))
            if not free:
                waiting_tiers.add(balancer.tier(trainer))
            return free

        replies = []
        for instruction in self.scheduler.instructions(room):
            match instruction:
                case Compute(chunk):
                    self._compute(chunk)
                case Verify():
                    self._verify(*instruction)
                case Free(chunk):
                    self._arena.take_back(self._slabs.pop(chunk, NO_SLAB))
                case Reply():
                    replies.append(instruction)
        return replies

    def tidy(self, clients: Collection[Client]) -> None:
        """Follow the machine's free memory, and give back the workers and pages that nothing uses."""
        self._bindings.forget(clients, {worker.binding for worker in self.pool.balancer.workers})
        self.pool.retire_surplus(self._bindings.wanted)
        memory = machine.memory()
        if self._config.settings.cache.window == "auto":
            allowed = memory.allowance(self.scheduler.window.used, _WINDOW_SHARE, _WINDOW_RESERVE)
            self.scheduler.resize_window(min(allowed, _WINDOW_MOST))
        for start, stop in self._arena.take_surplus(min(_SPARE_BYTES, memory.free // 8) if clients else 0):
            self.pool.arena.give_back(start, stop)

    def _compute(self, chunk: Chunk) -> None:
        group, dataset = chunk.group, chunk.payer.dataset
        slab = self._slabs[chunk] = self._arena.lend(self._slab_size(chunk))
        known_bad, verdict = self.bad.among(dataset, chunk.keys), self._verdict(chunk)
        field, seed = group.field_name, group.seed
        task = Task(
            dataset,
            field,
            seed,
            chunk.epoch,
            chunk.keys,
            chunk.pass_count,
            slab,
            known_bad,
            verdict,
            params=group.params,
        )
        if (totals := self._profile_of(chunk)) and totals.wants_trace():
            task = task._replace(traced=True)
        if chunk.fetch:
            task = task._replace(
                argument=chunk.fetch.argument, state=self._states.get(chunk.fetch.worker, b"")
            )
        elif not field and not self._passes.will_recur(
            dataset, group.summary.info.size, chunk.epoch, chunk.keys
        ):
            task = task._replace(will_recur=False)
        binding = self._bindings.of_chunk(chunk)

        def give_to_another() -> None:
            del self._slabs[chunk]  # The worker may yet write there.
            assignment.on_done = lambda done: self._arena.take_back(slab)
            assignment.on_lost = lambda fault, seconds: self._arena.take_back(slab)
            self.scheduler.lose(chunk, "", 0.0)

        done, lose = functools.partial(self._done, chunk), functools.partial(self.scheduler.lose, chunk)
        assignment = Assignment(task, chunk.payer.trainer, done, lose, give_to_another, binding)
        self.pool.assign(assignment)
        if binding is not None and not chunk.fetch:
            self.pool.retire_surplus(self._bindings.wanted)

    def _slab_size(self, chunk: Chunk) -> int:
        """A fetch cannot start small to learn its size. Pages that are not written cost nothing."""
        if chunk.fetch and not chunk.size:
            return len(self.pool.arena.view) // (_FETCHES_PER_WORKER * self.pool.balancer.size)
        return chunk.size + (chunk.size // 2 if chunk.group.cost.ragged else 0) + _SLAB_SLACK

    def _verify(self, client: Client, chunks: list[Chunk], pass_count: int) -> None:
        """Chunks whose check is lost or held up are computed anew."""
        pending = list(chunks)

        def settle(answers: list[bool]) -> None:
            for chunk, current in zip(pending, answers, strict=False):
                self.scheduler.verified(chunk, pass_count, current)
            pending.clear()

        def fail(*cause: object) -> None:
            settle([False] * len(chunks))

        if client.dataset in self.pool.lost or not self.pool.built:
            fail()
            return
        task = Recheck(client.dataset, pass_count, [(chunk.keys, chunk.basis) for chunk in chunks])
        self.pool.assign(Assignment(task, client.trainer, settle, fail, fail))

    def _done(self, chunk: Chunk, done: Done) -> None:
        dataset, slab = chunk.payer.dataset, self.pool.arena.view[self._slabs[chunk]]
        runs, errors, row = [], {}, 0
        for part in done.runs:
            if isinstance(part, Failure):
                if error := self.bad.judge(dataset, chunk.keys[row] & INDEX_MASK, part):
                    errors[row] = error
                runs.append(Run(1, bad=part.message))
            else:
                arrays = [slab[each] if isinstance(each, slice) else memoryview(each) for each in part.arrays]
                runs.append(Run(part.samples, part.layout, arrays, part.values))
                if self.bad.count(dataset) and not chunk.group.field_name:
                    self.bad.mended(dataset, chunk.keys[row : row + part.samples])
            row += runs[-1].count
        self._slabs[chunk] = self._arena.shrink(self._slabs[chunk], done.used)
        self.scheduler.finish(chunk, done, runs, errors)
        if chunk.fetch:
            row = chunk.fetch.samples
            if done.state:
                self._states[chunk.fetch.worker] = done.state
        self.made += 0 if chunk.group.field_name else row
        if totals := self._profile_of(chunk):
            totals.add(done.profile or Profile(), row, done.seconds)
        self.busy += done.seconds
        self.cpu += done.cpu
        self.cache.hits += done.hits
        self.cache.misses += done.misses
        self.cache.disk_hits += done.disk_hits
        self.cache.disk_read += done.disk_read

    def _profile_of(self, chunk: Chunk) -> ProfileTotals | None:
        dataset, summary = chunk.payer.dataset, chunk.group.summary
        if not summary.has_state or chunk.group.field_name:
            return None
        if dataset not in self.profiles:
            self.profiles[dataset] = ProfileTotals(dataset, summary.info.size)
        return self.profiles[dataset]

    def _verdict(self, chunk: Chunk) -> str:
        faults, fault = chunk.group.faults.get((chunk.epoch, chunk.keys[0]), (0, ""))
        if faults < _MAX_FAULTS:
            return ""
        if fault == "crashed":
            return f"crashed its worker {faults} times. Fix or remove it; the server's log shows where."
        timeout = self._config.settings.sample_timeout
        return f"hung its worker {faults} times for {timeout:g} s. If it is only slow, raise sample_timeout."
