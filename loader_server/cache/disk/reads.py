"""Reads entries in background threads, so that a worker can compute meanwhile, and need not wait for ever."""

import os
import threading
import time
from queue import Empty, SimpleQueue

from loader_server.cache.disk.direct import BLOCK, Buffer, Buffers, File, blocks
from loader_server.cache.disk.index import Entry
from loader_server.cache.disk.pacing import Pacer
from loader_server.runtime.inputs.reads import discount

_THREADS = 4
_IDLE_SECONDS = 5.0


class Read:
    """The bytes of an entry from `start` to `stop`."""

    __slots__ = ("buffer", "cancelled", "done", "entry", "file", "queued_at", "received", "start", "stop")

    def __init__(self, file: File, entry: Entry, start: int, stop: int, buffers: Buffers) -> None:
        self.file, self.entry, self.start, self.stop = file, entry, start, stop
        self.buffer = buffers.take(blocks((entry.offset + start) % BLOCK + stop - start))
        self.received, self.cancelled, self.queued_at = 0, False, time.monotonic()
        self.done = threading.Lock()
        """It is held until the thread has finished."""
        self.done.acquire()

    def verified(self) -> Buffer | None:
        skipped = (self.entry.offset + self.start) % BLOCK
        data = self.buffer[skipped : skipped + self.stop - self.start]
        return data if self.received >= skipped + len(data) and self.entry.matches(data, self.start) else None


class Reads:
    """It belongs to one process."""

    def __init__(self, pacer: Pacer) -> None:
        self.queued = 0
        """Bytes that the disk has yet to deliver."""
        self._pacer, self._buffers = pacer, Buffers()
        self._queue: SimpleQueue[Read] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._finished_at = 0.0

    def start(self, file: File, entry: Entry, start: int, stop: int) -> Read:
        read = Read(file, entry, start, stop, self._buffers)
        with self._lock:
            if self._threads <= self._unfinished and self._threads < _THREADS:
                threading.Thread(target=self._serve, name="loader-server-read", daemon=True).start()
                self._threads += 1
            self.queued, self._unfinished = self.queued + len(read.buffer), self._unfinished + 1
        self._queue.put(read)
        return read

    def _serve(self) -> None:
        while True:
            try:
                self._perform(self._queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if not self._unfinished:
                        self._threads -= 1
                        return

    def _perform(self, read: Read) -> None:
        size, offset = len(read.buffer), read.entry.offset + read.start
        if not read.cancelled:
            try:
                read.received = os.preadv(read.file.descriptor, [read.buffer.data], offset - offset % BLOCK)
            except OSError:
                read.received = 0
            discount(read.received)
            now = time.monotonic()
            self._pacer.reads.learn(size, now - max(read.queued_at, self._finished_at))
            self._finished_at = now
        with self._lock:
            self.queued, self._unfinished = self.queued - size, self._unfinished - 1
        read.done.release()
