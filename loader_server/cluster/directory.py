"""The first address: it tells trainers who the members are, and serves no sample itself.

Its thread owns the sockets, so that trainers are answered however long a call to Ray takes.
"""

import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import zmq

from loader_protocol.addresses import local_socket
from loader_protocol.keys import Key
from loader_protocol.messages import BEAT_SECONDS, Beat, Bye, Hello, Message, Refusal, Status, Welcome
from loader_protocol.report import CacheReport, Report
from loader_server.cluster.modules import MAX_BYTES
from loader_server.config.model import Config
from loader_server.config.reader import find_edit
from loader_server.runtime.inputs.records import FileRecord, Inputs
from loader_server.server.sockets import Peer, Sockets

_POLL_SECONDS = 0.1


class Membership(NamedTuple):
    members: list[str]
    absent: list[str]
    """Why each of the other chosen nodes is not a member."""


class Directory:
    def __init__(
        self, config: Config, address: str, key: Key | None, named: Mapping[str, list[Path]]
    ) -> None:
        self.membership = Membership([], [])
        """Any thread may replace it."""
        self._config = config
        self._watched: dict[str, Inputs] = {}
        for name, paths in named.items():
            files = [str(config.base / path) for path in paths]
            self._watched[name] = Inputs({file: FileRecord.of(file, MAX_BYTES) for file in files})
        self._peers: set[Peer] = set()
        self._sockets = Sockets(
            local_socket(config.path or config.base), address, key, 1, self._peers.discard
        )
        self.addresses = self._sockets.addresses
        self._began = time.monotonic()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        self._sockets.close()

    def _run(self) -> None:
        next_beat = 0.0
        while not self._closed:
            for source in zmq.select(self._sockets.sockets, [], [], _POLL_SECONDS)[0]:
                self._sockets.answer(source, self._handle)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                for peer in list(self._peers):
                    self._sockets.send(peer, Beat(self.membership.members))

    def _handle(self, peer: Peer, message: Message) -> Message | None:
        match message:
            case Hello():
                return self._greet(peer, message)
            case Bye():
                self._peers.discard(peer)
                return None
            case Status():
                return self._report()
        return Refusal("invalid", f"This address only lists members, and takes no {type(message).__name__}.")

    def _greet(self, peer: Peer, hello: Hello) -> Message:
        members, absent = self.membership
        if not members:
            return Refusal("wait", " ".join(["no node serves yet.", *absent]).removesuffix("."))
        names = [hello.dataset] if hello.dataset else list(self._watched)
        for name in [] if hello.returning else names:
            if edit := find_edit(self._config, name, self._watched.get(name, Inputs())):
                return Refusal("stale", f"{edit} Restart the server.")
        self._peers.add(peer)
        return Welcome(None, members=members)

    def _report(self) -> Report:
        members, absent = self.membership
        return Report(
            host=socket.gethostname(), uptime=time.monotonic() - self._began, ready=bool(members),
            addresses=self.addresses, members=members, absent=absent,
            loaders=[], restarts=0, busy=0.0, cpu=0.0, made=0, delivered=0, window_used=0, window_limit=0,
            cache=CacheReport(), datasets=[], trainers=[],
        )  # fmt: skip
