"""The server's ZeroMQ sockets: who may connect, answering what arrives, and sending without ever blocking."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import zmq

from loader_protocol.addresses import ENCRYPTED, LOCAL, endpoint
from loader_protocol.codec import ProtocolError, decode_from_client, encode
from loader_protocol.keys import Key
from loader_protocol.messages import MAX_PENDING, MAX_REQUEST_BYTES, FromClient, Message, Refusal
from loader_server.errors import ServerError
from loader_server.runtime import machine
from loader_server.runtime.logs import log

_READS_PER_TURN = 256
_LOCAL_SEND_BUFFER = 512 << 10
_ZAP = "inproc://zeromq.zap.01"


class Peer(NamedTuple):
    socket: zmq.Socket[bytes]
    identity: bytes


class Sockets:
    def __init__(
        self,
        local: Path,
        address: str | None,
        key: Key | None,
        io_threads: int,
        on_gone: Callable[[Peer], None],
        max_request_bytes: int = MAX_REQUEST_BYTES,
    ) -> None:
        """`on_gone` is called when a send finds that its peer has left or has stopped reading."""
        machine.check_limits()  # ZeroMQ aborts the process if it cannot have a thread or a descriptor.
        self.addresses = [f"{LOCAL}{local}"]
        self._key = key
        self._on_gone = on_gone
        self._max_request_bytes = max_request_bytes
        self._latest = zmq.Frame()
        with contextlib.ExitStack() as opened:
            # Binding deletes whatever is at the path, even a live server's socket, so the lock comes first.
            _lock(opened.enter_context(local.with_suffix(".lock").open("a+")))
            opened.callback(local.unlink, missing_ok=True)
            self._context = zmq.Context(io_threads)
            opened.callback(self._context.destroy, linger=0)
            self._authenticator = self._context.socket(zmq.REP)
            self._authenticator.bind(_ZAP)
            self._routers = [self._listen(self.addresses[0])]
            if address:
                self._routers.append(self._listen(address))
                port = self._routers[1].get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
                self.addresses.append(f"{address.rpartition(':')[0]}:{port}")
            self._opened = opened.pop_all()

    @property
    def sockets(self) -> list[zmq.Socket[bytes]]:
        return [*self._routers, self._authenticator]

    def answer(self, source: zmq.Socket[bytes], handle: Callable[[Peer, FromClient], Message | None]) -> None:
        """Answer some of what has arrived. One busy peer must not keep the server here."""
        for _ in range(_READS_PER_TURN):
            if not int(source.get(zmq.EVENTS)) & zmq.POLLIN:
                return
            received = source.recv_multipart(copy=False)
            self._latest, frames = received[-1], [frame.bytes for frame in received]
            if source is self._authenticator:
                known = self._key is not None and frames[5] == b"CURVE" and self._key.admits(frames[6])
                source.send_multipart([*frames[:2], b"200" if known else b"400", b"", b"", b""])
                continue
            peer = Peer(source, frames[0])
            try:
                answer = handle(peer, decode_from_client(frames[1:]))
            except ProtocolError as error:
                answer = Refusal("invalid", str(error))
            if answer:
                self.send(peer, answer)

    def enlarge_buffer(self, peer: Peer) -> None:
        """Enlarge the send buffer of the peer whose message is being handled.

        libzmq ignores SNDBUF on a local socket, and the default costs more context switches.
        """
        if peer.socket is self._routers[0]:
            with contextlib.suppress(OSError, zmq.ZMQError):
                connection = socket.socket(fileno=int(self._latest.get(zmq.SRCFD)))
                try:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_SEND_BUFFER)
                finally:
                    connection.detach()

    def send(self, peer: Peer, message: Message) -> list[zmq.MessageTracker]:
        """Gives trackers that tell when the message has left."""
        frames: list[Any] = encode(message)
        large = [len(frame) >= zmq.COPY_THRESHOLD for frame in frames]
        if len(frames) > 1 and not any(large):  # Copied frames count against the peer's credit too.
            frames[0], large[0] = zmq.Frame(frames[0], track=True, copy=False), True
        more = int(zmq.NOBLOCK | zmq.SNDMORE)
        try:
            peer.socket.send(peer.identity, more)
        except zmq.ZMQError:
            self._on_gone(peer)
            return []
        trackers = []
        for number, (frame, tracked) in enumerate(zip(frames, large, strict=True), start=1):
            flags = more if number < len(frames) else zmq.NOBLOCK
            if tracked:
                trackers.append(peer.socket.send(frame, flags, copy=False, track=True))
            else:
                peer.socket.send(frame, flags)
        return trackers

    def close(self) -> None:
        self._opened.close()

    def _listen(self, address: str) -> zmq.Socket[bytes]:
        router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = 1
        router.maxmsgsize = self._max_request_bytes
        router.sndhwm = 4 * MAX_PENDING  # Credits bound the bytes. This bounds beats to a frozen trainer.
        router.rcvhwm = 16
        router.backlog = 1024
        router.tcp_keepalive = 1
        router.ipv6 = "[" in address
        if address.startswith(ENCRYPTED):
            assert self._key
            for option, value in self._key.server_options().items():
                router.set(option, value)
        try:
            router.bind(_bindable(address))
        except (zmq.ZMQError, OSError) as error:
            raise ServerError(
                f"Cannot listen on {address}: {error.strerror}. Choose another address."
            ) from None
        return router


def _bindable(address: str) -> str:
    """ZeroMQ binds to numbers and interface names, but not to host names."""
    host, _, port = endpoint(address).removeprefix(ENCRYPTED).rpartition(":")
    interfaces = [name for _, name in socket.if_nameindex()]
    if address.startswith(LOCAL) or host.startswith(("[", "*")) or host in interfaces:
        return endpoint(address)
    number = socket.gethostbyname(host)
    if ipaddress.ip_address(number).is_loopback and not _asks_for_loopback(host):
        # Debian's /etc/hosts gives the host's own name as 127.0.1.1, which is not what other hosts look up.
        own = host.lower().partition(".")[0] == socket.gethostname().lower().partition(".")[0]
        if own and address.startswith(ENCRYPTED):
            log.warning(
                "%s is %s on this host, which no other host can reach, so the server listens on every "
                "interface. Trainers still need the key. To listen on one, give its IP address.", host, number,
            )  # fmt: skip
            return f"{ENCRYPTED}*:{port}"
        log.warning(
            "%s is %s on this host, so no other host can reach %s. To serve them, give an interface's IP "
            "address, or * for every interface.", host, number, address,
        )  # fmt: skip
    return f"{ENCRYPTED}{number}:{port}"


def _asks_for_loopback(host: str) -> bool:
    """For a host that resolves to loopback: whether it is written as a number, or as a kind of localhost."""
    return host.replace(".", "").isdigit() or "localhost" in host.lower()


def _lock(file: TextIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        raise ServerError(
            f"A server is already running for this config (process {file.read().strip()}). "
            "Trainers can share it; to load changes, stop it first."
        ) from None
    file.truncate(0)
    print(os.getpid(), file=file, flush=True)
