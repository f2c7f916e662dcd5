"""The receive thread, and the trainer's handle on it.

The thread owns the sockets, the server set and the dispatcher. The trainer's thread only queues commands, and
waits for events. The thread holds no reference to the dataset, so dropping the dataset ends it.
"""

import contextlib
import copy
import itertools
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from loader_client.errors import LoaderError, LoaderTimeout
from loader_client.receive.dispatch import Dispatcher
from loader_client.receive.link import NO_ANSWER, Link
from loader_client.receive.pending import PendingBatch
from loader_client.receive.servers import ServerSet
from loader_client.receive.target import Target
from loader_protocol.addresses import LOCAL
from loader_protocol.messages import Batch, Beat, DatasetInfo, Refusal, Welcome
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

_TICK_SECONDS = 0.1
_NOTICE_SECONDS = 2.0
_SLOW_NOTICE_SECONDS = 30.0
_trainer_numbers = itertools.count()


class Receiver:
    def __init__(self, target: Target, timeout: float) -> None:
        self._pid = os.getpid()
        self._target = target
        self._timeout = timeout
        remote = not all(address.startswith(LOCAL) for address in target.addresses)
        self._context = zmq.Context(io_threads=min(4, os.cpu_count() or 1) if remote else 1)
        self._server_set = ServerSet(
            self._context, target, f"{socket.gethostname()}:{self._pid}#{next(_trainer_numbers)}"
        )
        self._dispatcher = Dispatcher()
        self._commands: deque[Callable[[], None]] = deque()
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._started = threading.Event()
        self._error: Exception | None = None
        self._trouble = ""
        self._thread = threading.Thread(target=self._run, name="loader-client", daemon=True)
        self._thread.start()

    @property
    def usable(self) -> bool:
        """False once it has failed or been closed, and in a forked child, where the thread is gone."""
        return self._error is None and self._pid == os.getpid()

    def info(self) -> DatasetInfo:
        self._wait(self._started)
        assert self._target.info
        return self._target.info

    def submit(self, batch: PendingBatch, waited: float) -> None:
        self._dispatcher.waited = waited
        self._post(lambda: self._dispatcher.submit(batch))

    def confirm(self, batch: PendingBatch) -> None:
        self._post(lambda: self._dispatcher.confirm(batch, time.monotonic()))

    def cancel(self, batch: PendingBatch) -> None:
        self._post(lambda: self._dispatcher.cancel(batch))

    def take(self, batch: PendingBatch) -> Any:
        self._wait(batch.done)
        result, batch.result = batch.result, None
        if isinstance(result, Exception):
            try:
                raise result.with_traceback(None)
            finally:
                del result  # Or its traceback would be a cycle, and keep a dropped pass open.
        assert result
        return result()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._error = self._error or LoaderError("The dataset was closed.")
        self._wake()
        if threading.current_thread() is not self._thread:  # The collector can run on any thread.
            self._thread.join(2)
        self._wake_writer.close()

    def _post(self, command: Callable[[], None]) -> None:
        if self.usable:
            self._commands.append(command)
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # Full, so the thread will wake anyway; or it has ended.
            self._wake_writer.send(b"\0", getattr(socket, "MSG_NOSIGNAL", 0))

    def _wait(self, event: threading.Event) -> None:
        # Time is counted in ticks, so that a process that was suspended does not wake up to a time-out.
        waited, noticed = 0.0, False
        while not event.wait(_TICK_SECONDS):
            if self._error:
                raise copy.copy(self._error)  # A kept traceback would keep the dataset alive.
            waited += _TICK_SECONDS
            if waited >= self._timeout:
                raise LoaderTimeout(
                    f"Waited {self._timeout:g} s: {self._cause()}. To wait longer, raise timeout=."
                )
            if not noticed and waited >= (_NOTICE_SECONDS if self._trouble else _SLOW_NOTICE_SECONDS):
                noticed = True
                log.warning("Waiting for loader-server: %s", printable(self._cause()))

    def _cause(self) -> str:
        trouble = self._trouble.rstrip(".")
        if NO_ANSWER in trouble:
            return f"{trouble}. {self._target.how_to_start()}"
        return (
            trouble or "the server is up but has not made the batch. See its log, or `loader-server status`"
        )

    def _run(self) -> None:
        try:
            while not self._error:
                self._poll_once()
        except Exception as error:
            self._error = error
        finally:
            self._commands.clear()  # They refer to this object, so only the collector would free their batches.
            self._server_set.close()
            self._context.term()
            self._wake_reader.close()

    def _poll_once(self) -> None:
        self._server_set.tick(time.monotonic())
        self._trouble = self._server_set.trouble()
        if self._server_set.started:
            self._started.set()
        self._dispatch()
        links = self._server_set.links
        watched: list[Any] = [self._wake_reader.fileno()]
        watched += [
            each for link in links if link.dealer for each in (link.dealer.socket, link.dealer.monitor)
        ]
        ready = dict(zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], int(_TICK_SECONDS * 1000)))
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        while self._commands:
            self._commands.popleft()()
        self._dispatch()  # New requests go out before batches are put together.
        for link in links:
            try:
                self._read(link)
            except LoaderError as error:
                self._server_set.exclude(link, error, time.monotonic())
            if link.dealer and link.dealer.monitor in ready:
                link.read_monitor(time.monotonic())

    def _dispatch(self) -> None:
        links = self._server_set.serving() if self._server_set.started else {}
        for lane, message in self._dispatcher.tick(links, time.monotonic()):
            if dealer := links[lane].dealer:
                dealer.send(message)

    def _read(self, link: Link) -> None:
        for message in link.receive(time.monotonic()):
            now = time.monotonic()
            match message:
                case Batch():
                    if message.profile:
                        self._target.profiles[link.address] = message.profile
                    self._dispatcher.answered(message, now)
                case Refusal(id=int(number)):
                    self._dispatcher.refused(number, message)
                case Refusal():
                    self._server_set.refused(link, message, now)
                case Welcome():
                    self._server_set.welcomed(link, message, now)
                case Beat():
                    self._server_set.follow_members(link, message.members)
