"""What runs on each node: it keeps one server going. Ray makes it an actor, but it knows nothing of Ray.

The actor's thread calls the methods, which all return quickly. A thread of its own starts and watches the
server, and tells how that goes by replacing `_state`.
"""

import dataclasses
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from loader_protocol.addresses import SOCKET_DIR_VARIABLE
from loader_protocol.keys import Key
from loader_protocol.report import Report
from loader_server.cluster.modules import Modules
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.runtime.user_code import MODULES_VARIABLE
from loader_server.server.launch import Server
from loader_server.server.probe import ask_report

_WATCH_SECONDS = 0.5
_RETRY_SECONDS = 10.0
_SILENT_SECONDS = 60.0


@dataclass(frozen=True)
class NodeSpec:
    config: Config
    modules: Modules
    scheme: str
    host: str
    port: int
    """The node takes a free one if this is in use."""
    workers: int


@dataclass(frozen=True)
class State:
    configured: bool = False
    report: Report | None = None
    """What the server said when it was ready, for as long as it runs."""
    trouble: str = ""
    """Why the server last failed to start."""


class Node:
    def __init__(self, name: str, lease: float, leave: Callable[[], None]) -> None:
        """It outlives the command, but calls `leave` after `lease` seconds with neither a poll nor a trainer."""
        self._state = State()
        self._spec: tuple[NodeSpec, Key | None] | None = None
        self._server: Server | None = None
        self._last_used = time.monotonic()
        self._stopped = threading.Event()
        parent = Path(os.environ.get(SOCKET_DIR_VARIABLE) or "/tmp").expanduser()
        self._folder = parent / f"loader-node-{name}"
        shutil.rmtree(self._folder, ignore_errors=True)  # It is there if this actor was killed and restarted.
        self._folder.mkdir(0o700, parents=True)
        os.environ[SOCKET_DIR_VARIABLE] = str(self._folder)
        threading.Thread(target=self._run, args=(lease, leave), daemon=True).start()

    def configure(self, spec: NodeSpec, key: Key | None) -> State:
        """Ray stores a constructor's arguments and spills large ones to disk, so the key comes by itself."""
        self._spec = dataclasses.replace(spec, port=_usable_port(spec.host, spec.port)), key
        return self.poll()

    def poll(self) -> State:
        self._last_used = time.monotonic()
        return dataclasses.replace(self._state, configured=self._spec is not None)

    def stop(self) -> None:
        """A server that is still starting ends with this process."""
        self._stopped.set()
        if server := self._server:
            server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, lease: float, leave: Callable[[], None]) -> None:
        retry = 0.0
        while not self._stopped.wait(_WATCH_SECONDS):
            if self._server:
                self._watch(self._server)
            elif self._spec and time.monotonic() > retry:
                try:
                    self._start(*self._spec)
                except Exception as error:  # Whatever it is, the command must hear of it.
                    self._state = State(trouble=str(error) if isinstance(error, ServerError) else repr(error))
                    retry = time.monotonic() + _RETRY_SECONDS
            if time.monotonic() > self._last_used + lease:
                self.stop()
                leave()

    def _start(self, spec: NodeSpec, key: Key | None) -> None:
        key_file = self._folder / "key"
        host = f"[{spec.host}]" if ":" in spec.host else spec.host
        address = f"{spec.scheme}{host}:{spec.port}"
        overrides = {"address": address, "workers": spec.workers, "key_file": str(key_file)}
        settings = spec.config.settings.model_copy(update=overrides)
        # Without a path the server does not look for edits, which only the command's host can judge.
        config = dataclasses.replace(spec.config, settings=settings, path=None)
        os.environ[MODULES_VARIABLE] = str(spec.modules.unpack(self._folder / "modules", config.base))
        try:
            if key:
                key_file.touch(0o600)
                key_file.write_text(key.secret.hex())
            self._server = Server(config)
        finally:
            key_file.unlink(missing_ok=True)
        self._state = State(report=ask_report(self._server.address, timeout=_SILENT_SECONDS))

    def _watch(self, server: Server) -> None:
        try:
            if psutil.Process(server.pid).status() != psutil.STATUS_ZOMBIE:
                if ask_report(server.address, timeout=_SILENT_SECONDS).trainers:
                    self._last_used = time.monotonic()
                if self._state.report:
                    return
        except (ServerError, psutil.Error):
            pass
        self._server, self._state = None, State()
        server.close()


def _usable_port(host: str, port: int) -> int:
    """Chosen once, so that a restarted server has the same address, and so the same share of the samples."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError):
        listener = socket.create_server(("", 0), family=family)
    with listener:
        return int(listener.getsockname()[1])
