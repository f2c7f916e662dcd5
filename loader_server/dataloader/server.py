"""The server of one DataLoader iterator. It lives as long as torch's workers would.

It is forked from the trainer, and so holds the Dataset as it was then, for every fork server that it needs.
Where torch would not fork, it is a new program, and each worker unpickles the Dataset.
"""

import contextlib
import fcntl
import logging
import math
import mmap
import os
import pickle
import secrets
import signal
import socket
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from loader_client.errors import LoaderError, LoaderTimeout
from loader_protocol.addresses import LOCAL, AccessError, dataloader_socket
from loader_protocol.messages import DatasetInfo
from loader_protocol.report import Report
from loader_server.cache.holder import Attached
from loader_server.cache.pixels import open_cache
from loader_server.config.model import Config, DatasetConfig, Settings
from loader_server.dataloader import worker
from loader_server.dataloader.children import fork_detached, program, spawn_detached, stop
from loader_server.dataloader.keeper import borrow_cache, keeper_for
from loader_server.dataloader.options import Options
from loader_server.dataloader.spawning import pack
from loader_server.decode.self_check import check_window_decoder
from loader_server.errors import ServerError
from loader_server.intercept import session
from loader_server.pipeline.results import DatasetSummary
from loader_server.runtime.logs import log, log_to_stderr
from loader_server.runtime.shared_memory import SharedFile
from loader_server.runtime.subprocesses import ForkedProcess, Process, catch_stop_signals, depend_on
from loader_server.server.loop import ServerLoop
from loader_server.server.profiles import ProfileTotals
from loader_server.workers.channel import Channel
from loader_server.workers.forking import fork_on_request, receive_build
from loader_server.workers.launcher import Launcher
from loader_server.workers.messages import Built

_GRACE_SECONDS = 5.0
"""For a worker to finish its batch, as in torch: it may hold a lock that the trainer shares."""
_POLL_SECONDS = 0.1
_START_SECONDS = 300.0
_UNLIMITED = 1 << 60


class _Plan(NamedTuple):
    owner: int
    path: Path
    summary: DatasetSummary
    workers: int
    options: Options
    keeper: int | None
    """A descriptor on which to ask for the memory cache."""
    profile: ProfileTotals
    log_level: int
    load: Callable[[], worker.Work]


class Server:
    """The trainer's handle. The server is ready when this has been made."""

    def __init__(self, work: worker.Work, forks: bool, profile: ProfileTotals, quiet: bool) -> None:
        """Unless it is `quiet`, it logs the line on what was sped up."""
        try:
            path = dataloader_socket(secrets.token_hex(6))
        except AccessError as error:
            raise LoaderError(str(error)) from None
        self.address, self.secret, self._owner = f"{LOCAL}{path}", secrets.token_bytes(16), os.getpid()
        info = DatasetInfo(work.name, work.size, "", "", "", "")
        summary = DatasetSummary(info, has_state=True, secret=self.secret)
        keeper, level = None, max(log.level, logging.WARNING if quiet else logging.INFO)
        if work.options.optimize != "none":
            if forks:  # Or the workers of every pass would do these again.
                session.preload()
                check_window_decoder()
            keeper = keeper_for(work.options.cache.memory, forks)
        plan = _Plan(
            self._owner, path, summary, len(work.loops), work.options, keeper, profile, level, lambda: work
        )
        ours, theirs = Pipe()
        with ours:
            with theirs:
                self._process = (
                    fork_detached(lambda: _run(plan, theirs)) if forks else _spawn(plan, ours, theirs)
                )
            self.close = weakref.finalize(self, _close, self._process, self._owner, path)
            try:
                self._await_ready(ours)
            except BaseException:
                self.close()
                raise

    @property
    def is_ours(self) -> bool:
        """False in a child that the trainer has forked."""
        return self._owner == os.getpid()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def _await_ready(self, pipe: Connection) -> None:
        waited = 0.0
        while not pipe.poll(_POLL_SECONDS) and not self.has_ended:
            if (waited := waited + _POLL_SECONDS) >= _START_SECONDS:
                raise LoaderTimeout(
                    f"The DataLoader's server has not started in {_START_SECONDS:g} s. Another thread may have "
                    'held a lock when it was forked; multiprocessing_context="spawn" avoids that.'
                )
        with contextlib.suppress(EOFError, ConnectionError):
            if pipe.poll():
                if error := pipe.recv():
                    raise LoaderError(error)
                return
        raise LoaderError(f"The DataLoader's server ended with status {self._process.wait()} as it started.")


def _spawn(plan: _Plan, ours: Connection, theirs: Connection) -> Process:
    parcel = pack(plan.load())
    passed = [theirs.fileno(), *parcel.descriptors, *filter(None, [plan.keeper])]
    process = spawn_detached(program(__name__, "main", theirs.fileno()), passed)
    theirs.close()
    with contextlib.suppress(ConnectionError):  # It has ended, as the wait for it will tell.
        ours.send_bytes(pickle.dumps(plan._replace(load=parcel.open)))
    return process


def main(descriptor: int) -> None:
    pipe = Connection(descriptor)
    _run(pickle.loads(pipe.recv_bytes()), pipe)


def _close(process: Process, owner: int, path: Path) -> None:
    if owner == os.getpid():
        stop(process, 2 * _GRACE_SECONDS)
        _remove(path)


def _remove(path: Path) -> None:
    for each in (path, path.with_suffix(".lock")):
        each.unlink(missing_ok=True)


def _remove_abandoned() -> None:
    """The sockets of servers that were killed together with their trainers. A lock is empty until it is held."""
    pattern = dataloader_socket("*")
    for path in pattern.parent.glob(pattern.name):
        with contextlib.suppress(OSError), path.with_suffix(".lock").open("r+") as lock:
            if lock.read():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)


def _run(plan: _Plan, pipe: Connection) -> None:
    caught = catch_stop_signals()
    log_to_stderr()
    log.setLevel(plan.log_level)
    launcher, name = _Forker(plan), plan.summary.info.name

    def on_ready(report: Report) -> None:
        pipe.send("")
        _remove_abandoned()

    try:
        loop = ServerLoop(_config(plan), plan.path, launcher, max_request_bytes=-1)
        loop.profiles[name] = plan.profile
        try:
            loop.serve(lambda: bool(caught) or os.getppid() != plan.owner, on_ready)
        finally:
            launcher.stopping[0] = 1
            loop.close(_GRACE_SECONDS if os.getppid() == plan.owner else 0.0)
    except ServerError as error:
        pipe.send(str(error))
    finally:
        _remove(plan.path)


def _config(plan: _Plan) -> Config:
    """Nothing is kept for other trainers, and the DataLoader's `prefetch_factor` and `timeout` are the limits."""
    settings = Settings.model_construct(
        workers=plan.workers,
        cache=plan.options.cache.model_copy(update={"window": 0}),
        client_allowance=_UNLIMITED,  # type: ignore[arg-type]
        sample_timeout=math.inf,
        datasets={plan.summary.info.name: DatasetConfig(source={})},
    )
    return Config(settings, Path("/"), None, {})


class _Forker(Launcher):
    def __init__(self, plan: _Plan) -> None:
        self.stopping = mmap.mmap(-1, 1)
        self._plan, self._server = plan, os.getpid()

    def hold_cache(self, config: Config) -> Attached | None:
        return None if self._plan.keeper is None else borrow_cache(self._plan.keeper)

    def launch(self, arena: SharedFile, cache: Attached | None) -> tuple[Process, socket.socket]:
        ours, theirs = socket.socketpair()
        os.register_at_fork(after_in_child=ours.close)  # Or the fork server would not see the server go.
        with theirs:
            process = ForkedProcess(lambda: self._fork_workers(Channel(theirs, blocking=True), arena, cache))
        with contextlib.suppress(OSError):  # Whichever of the two comes first does it.
            os.setpgid(process.pid, process.pid)
        return process, ours

    def _fork_workers(self, control: Channel, arena: SharedFile, memory: Attached | None) -> None:
        depend_on(self._server, oom_score=500)
        os.setpgid(0, 0)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        receive_build(control)
        worker.prepare_process()
        plan, cache = self._plan, None
        if plan.options.optimize != "none":
            cache = open_cache(plan.options.cache, memory.memory if memory else None)
            session.install()
        control.send(Built({plan.summary.info.name: plan.summary}, b"", {}))
        fork_on_request(
            control, lambda channel: worker.serve(channel, plan.load, arena.view, cache, self.stopping)
        )
