"""Adds entries in a background thread, a batch at a time, and keeps the ledger.

A worker never waits for it: while both buffers are in use, it takes nothing. An entry's slot in the index is
written after its bytes, and nothing is synced, since the checksums show whatever a crash has lost.
"""

import contextlib
import os
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from loader_server.cache.disk.direct import Buffer, aligned, blocks
from loader_server.cache.disk.folder import Folder, segment_name
from loader_server.cache.disk.index import Entry, Index
from loader_server.cache.disk.pacing import Pacer
from loader_server.cache.disk.space import Ledger, Refusal, Setting
from loader_server.cache.entries import Key
from loader_server.cache.records import write_all
from loader_server.runtime.logs import log

_BATCH = 4 << 20
_ALIGNMENT = 64
_GATHER_SECONDS = 0.02
_NOTE_SECONDS = 1.0
_LOCK_SECONDS, _PATIENT_LOCK_SECONDS = 2.0, 30.0
_RETRY_SECONDS = 60.0


@dataclass
class Usage:
    limit: int = 0
    room: int = 0
    least_worth: float = 0.0
    error: OSError | None = None
    """Why the folder could not be changed, when that was last tried."""
    failed_at: float = 0.0


@dataclass
class _Batch:
    buffer: Buffer = field(default_factory=lambda: np.empty(0, np.uint8))
    size: int = 0
    entries: list[Entry] = field(default_factory=list)
    """Their offsets are in the buffer."""


class Writer:
    """It belongs to one process."""

    def __init__(self, folder: Folder, index: Index, setting: Setting, usage: Usage, pacer: Pacer) -> None:
        self.displaces_before: float | None = None
        """If set, callers wait for the disk, and segments that were last used before this time give way."""
        self.outcomes = Counter[str]()
        """How many images were "added", and entries "refused"."""
        self._folder, self._index, self._setting = folder, index, setting
        self._usage, self._pacer = usage, pacer
        self._changed = threading.Condition()
        self._filling, self._spare = _Batch(), _Batch()
        self._unwritten: set[Key] = set()
        self._saved: defaultdict[int, float] = defaultdict(float)
        self._refusals: list[Refusal] = []
        self._running, self._hurried, self._noted_at = False, False, 0.0

    def is_full(self, size: int) -> bool:
        return self.displaces_before is None and size + self._filling.size > self._usage.room

    def takes(self, key: Key, size: int) -> bool:
        usage = self._usage
        if self.is_full(size) or key in self._unwritten:
            return False
        if self.displaces_before is not None:
            return True
        resting = usage.error and time.monotonic() < usage.failed_at + _RETRY_SECONDS
        return not resting and self._has_buffer(size) and self._pacer.should_write()

    def put(self, entry: Entry, data: Buffer) -> None:
        """The data is copied. It may have any shape and strides."""
        with self._changed:
            if entry.seconds < self._usage.least_worth * entry.size and self.displaces_before is None:
                self._wake_for_notes()
                return
            while not self._has_buffer(entry.size):
                self._wake(hurry=True)
                if self.displaces_before is None or not self._running:
                    return
                self._changed.wait()
            batch = self._filling
            if len(batch.buffer) < batch.size + entry.size:
                batch.buffer = np.frombuffer(aligned(max(_BATCH, blocks(entry.size))), np.uint8)
            copy = batch.buffer[batch.size : batch.size + entry.size]
            copy.reshape(data.shape)[...] = data
            batch.entries.append(entry._replace(offset=batch.size, sums=entry.checksums(copy)))
            batch.size += entry.size + -entry.size % _ALIGNMENT
            self._unwritten.add(entry.key)
            self._wake(hurry=2 * batch.size >= _BATCH)

    def note_hit(self, entry: Entry) -> None:
        with self._changed:
            self._saved[entry.segment] += entry.seconds
            self._wake_for_notes()

    def note_refusal(self, key: Key, size: int, seconds: float) -> None:
        with self._changed:
            self._refusals.append(Refusal(key[0] ^ key[1], size, seconds))
            self._wake_for_notes()

    def flush(self) -> None:
        with self._changed:
            if self._running or self._saved or self._refusals:
                self._wake(hurry=True)
            self._changed.wait_for(lambda: not self._running)

    def measure(self) -> None:
        with contextlib.suppress(OSError):
            self._measure(self._folder.ledger())

    def _has_buffer(self, size: int) -> bool:
        return not self._filling.size or self._filling.size + size <= _BATCH

    def _wake_for_notes(self) -> None:
        if not self._running and time.monotonic() > self._noted_at + _NOTE_SECONDS:
            self._wake(hurry=False)

    def _wake(self, hurry: bool) -> None:
        if hurry and not self._hurried:
            self._hurried = True
            self._changed.notify_all()
        if not self._running:
            with contextlib.suppress(RuntimeError):  # The system refuses a thread, for now.
                threading.Thread(target=self._run, name="loader-server-write", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        more = True
        while more:
            with self._changed:
                self._changed.wait_for(lambda: self._hurried, _GATHER_SECONDS)
                batch, self._filling, self._hurried = self._filling, self._spare, False
                saved, refusals = self._saved, self._refusals
                self._saved, self._refusals, self._noted_at = defaultdict(float), [], time.monotonic()
                self._changed.notify_all()
            try:
                with self._reporting():
                    self._write(batch, saved, refusals)
            finally:
                with self._changed:
                    self._unwritten -= {entry.key for entry in batch.entries}
                    self._spare = _Batch(batch.buffer) if len(batch.buffer) == _BATCH else _Batch()
                    self._running = more = bool(self._filling.entries) or self._hurried
                    self._changed.notify_all()

    def _write(self, batch: _Batch, saved: dict[int, float], refusals: list[Refusal]) -> None:
        patience = _LOCK_SECONDS if self.displaces_before is None else _PATIENT_LOCK_SECONDS
        with self._folder.locked(patience) as ledger:
            now, limit = time.time(), self._measure(ledger)
            ledger.credit(saved, now)
            ledger.refuse(refusals, now)
            ledger.trim(limit, now)
            if self.displaces_before is not None:
                ledger.make_room(blocks(batch.size), limit, self.displaces_before)
            room = ledger.room(limit)
            entries = [entry for entry in batch.entries if blocks(entry.offset + entry.size) <= room]
            if entries:
                size = blocks(entries[-1].offset + entries[-1].size)
                number, start = ledger.append(size, len(entries), limit, 1 + secrets.randbits(31), now)
            self._usage.room, self._usage.least_worth = ledger.room(limit), ledger.least_worth(now)
        self.outcomes["refused"] += len(batch.entries) - len(entries)
        if not entries:
            return
        began = time.monotonic()
        try:
            file = self._folder.open(segment_name(number), os.O_WRONLY).uncached()
        except FileNotFoundError:  # The cache has just been cleared.
            return
        write_all(file.descriptor, batch.buffer[:size].data, start)
        self._pacer.writes.learn(size, time.monotonic() - began)
        placed = [entry._replace(segment=number, offset=start + entry.offset) for entry in entries]
        with self._folder.locked(patience) as ledger:
            self._index.add(placed, ledger.segments, ledger.entries)
        self.outcomes["added"] += sum(entry.is_image for entry in entries)
        self._usage.error = None

    def _measure(self, ledger: Ledger) -> int:
        usage = self._usage
        usage.limit = self._folder.limit(self._setting, ledger.used)
        usage.room, usage.least_worth = ledger.room(usage.limit), ledger.least_worth(time.time())
        return usage.limit

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, TimeoutError) and self.displaces_before is None:
                return
            if isinstance(error, FileNotFoundError):  # Someone has deleted the folder.
                with contextlib.suppress(OSError):
                    self._folder.create()
                    self._index.forget_file()
                    return
            if not self._usage.error and self.displaces_before is None:
                message = "Cannot add to the disk cache in %s: %s. What it lacks is decoded."
                log.warning(message, self._folder.path, error.strerror)
            self._usage.error, self._usage.failed_at = error, time.monotonic()
