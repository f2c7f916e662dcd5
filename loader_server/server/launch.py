"""Starting a server from Python."""

import atexit
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from loader_protocol.addresses import SOCKET_DIR_VARIABLE
from loader_server.config.model import Config
from loader_server.config.reader import ConfigSource, read_config
from loader_server.errors import ServerError
from loader_server.server.probe import ask_report

_STOP_SECONDS = 10


def start(config: ConfigSource, *, workers: int | None = None, address: str | None = None) -> "Server":
    """Start a server for a config file or a dict, and return once it is ready.

    It runs until `close()`, or until this process ends. Ctrl-C in a terminal or notebook does not reach it.
    """
    return Server(read_config(config, workers=workers, address=address))


class Server:
    """A handle on a server that this process started."""

    address: str
    """Its private local socket."""
    addresses: list[str]
    """That, and then its TCP address if it has one."""
    socket_dir: Path
    """Trainers that have this as LOADER_SERVER_SOCKET_DIR find the server by its config file."""

    def __init__(self, config: Config) -> None:
        self._owner = os.getpid()
        parent = Path(os.environ.get(SOCKET_DIR_VARIABLE) or "/tmp").expanduser()
        parent.mkdir(parents=True, exist_ok=True)
        self.socket_dir = Path(tempfile.mkdtemp(prefix="loader-", dir=parent.absolute()))
        # The user's modules should be as importable there as they are here.
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "loader_server.server.running", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={**os.environ, "PYTHONPATH": path},
            )
        atexit.register(self.close)
        try:
            with ours:
                self.addresses = self._await_ready(config, ours)
        except BaseException:
            self.close()
            raise
        self.address = self.addresses[0]

    @property
    def pid(self) -> int:
        return self._process.pid

    def status(self) -> dict[str, Any]:
        """The server's counters, as plain data."""
        status = dataclasses.asdict(ask_report(self.address))
        status["cache"]["tile_hits"] = status["cache"]["disk_hits"]  # Its name in release 0.1.0.
        return status

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        atexit.unregister(self.close)
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.socket_dir, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_ready(self, config: Config, pipe: Connection) -> list[str]:
        try:
            pipe.send((config, self.socket_dir, self._owner))
            outcome: list[str] | ServerError = pipe.recv()
        except (EOFError, ConnectionError):
            outcome = ServerError(f"The server ended with status {self._process.wait()} before it was ready.")
        if isinstance(outcome, ServerError):
            raise outcome
        return outcome
