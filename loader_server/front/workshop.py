"""Joins the scheduler to the pool: lends slabs, hands out chunks, and takes in the results."""

from collections.abc import Callable

from loader_protocol.report import CacheReport
from loader_protocol.samples import Run
from loader_server import machine
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.front.bad_samples import BadSamples
from loader_server.front.scheduler import Scheduler
from loader_server.front.window import Window
from loader_server.front.work import Chunk
from loader_server.logs import log
from loader_server.pool.arena import Arena
from loader_server.pool.orders import INDEX_MASK, Done, Failure, Offer, Task
from loader_server.pool.pool import Pool
from loader_server.shared_memory import SharedFile

_WINDOW_SHARE = 0.1
_WINDOW_MOST = 4 << 30
_WINDOW_RESERVE = 0.15
"""Less than the memory cache leaves free, so that the cache gives way first."""
_BATCH_SHARE = 0.25
_SPARE_BYTES = 256 << 20
"""Free slabs keep their pages up to this, since fresh pages are slow."""
_SLAB_SLACK = 4096
_MAX_STRIKES = 4


class Workshop:
    def __init__(self, config: Config, loaders: int, data_changed: Callable[[], None]) -> None:
        self.offers: dict[str, Offer] = {}
        self.visit = 0
        self.made, self.busy, self.cpu = 0, 0.0, 0.0
        self.cache = CacheReport()
        self.bad = BadSamples(config)
        self._config = config
        self._data_changed = data_changed
        total = machine.memory().total
        setting = config.settings.cache.window
        self.window = Window(
            0 if setting == "auto" else setting, lambda chunk: self._arena.take_back(chunk.slab)
        )
        self._shared = SharedFile.create("samples", total + self.window.limit)
        self._arena = Arena(len(self._shared.view))
        self.scheduler = Scheduler(self.window, loaders, int(_BATCH_SHARE * total))
        self.pool: Pool[Chunk] = Pool(config, loaders, self._shared.descriptor, self)
        self.tidy(idle=True)

    def hand_out(self) -> None:
        while True:
            free = self.pool.free_loaders()
            chunk = self.scheduler.plan(len(free), idle=bool(free) and not free[0].work)
            if chunk is None:
                return
            group = chunk.group
            room = chunk.size + chunk.size // 2 * group.cost.ragged
            chunk.slab = self._arena.lend(room + _SLAB_SLACK)
            what = (group.dataset, group.field_name, group.seed, chunk.epoch, chunk.keys)
            task = Task(*what, self.visit, chunk.slab, self._verdict(chunk))
            self.pool.assign(free[0], chunk, task, suspect=(chunk.epoch, chunk.keys[0]) in group.strikes)

    def tidy(self, idle: bool) -> None:
        """Follow the machine's free memory, and give back pages that nothing uses."""
        memory = machine.memory()
        if self._config.settings.cache.window == "auto":
            allowed = memory.allowance(self.window.used, _WINDOW_SHARE, _WINDOW_RESERVE)
            self.window.resize(min(allowed, _WINDOW_MOST))
        for start, stop in self._arena.surplus(0 if idle else min(_SPARE_BYTES, memory.free // 8)):
            self._shared.give_back(start, stop)

    def built(self, offers: dict[str, Offer]) -> None:
        if self.offers and offers != self.offers:
            self._data_changed()
        self.offers = offers

    def build_failed(self, message: str) -> None:
        if not self.offers:
            raise ServerError(message)
        log.error("%s Trying again.", message)

    def done(self, chunk: Chunk, done: Done) -> None:
        group, slab = chunk.group, self._shared.view[chunk.slab]
        runs, errors, row, failed = [], {}, 0, 0
        if self.bad.count(group.dataset) and not group.field_name:
            self._forgive(chunk, done)
        for part in done.runs:
            if isinstance(part, Failure):
                if error := self.bad.judge(group.dataset, group.size, chunk.keys[row] & INDEX_MASK, part):
                    errors[row] = error
                runs.append(Run(1, bad=part.message))
                failed += 1
            else:
                arrays = [
                    slab[array] if isinstance(array, slice) else memoryview(array) for array in part.arrays
                ]
                runs.append(Run(part.samples, part.layout, arrays, part.values))
            row += runs[-1].count
        chunk.slab = self._arena.shrink(chunk.slab, done.used)
        chunk.cached = done.cached
        if row > failed:
            group.cost.learn(done.seconds / row, -(-done.size // (row - failed)))
        self._count(0 if group.field_name else row, done)
        self.scheduler.finish(chunk, runs, errors, done.size)

    def lost(self, chunk: Chunk, fault: str) -> None:
        self.scheduler.lose(chunk, fault)

    def _forgive(self, chunk: Chunk, done: Done) -> None:
        row = 0
        for part in done.runs:
            count = 1 if isinstance(part, Failure) else part.samples
            if not isinstance(part, Failure):
                self.bad.mended(
                    chunk.group.dataset, [key & INDEX_MASK for key in chunk.keys[row : row + count]]
                )
            row += count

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
            return f"crashed its loader {strikes} times. Fix or remove it; the server's log shows where."
        timeout = self._config.settings.sample_timeout
        return f"hung its loader {strikes} times for {timeout:g} s. If it is only slow, raise sample_timeout."
