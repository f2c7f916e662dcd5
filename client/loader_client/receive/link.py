"""One connection to one server, made anew whenever it fails.

ZeroMQ reconnects silently and loses what was in flight, so that is turned off: a link that breaks says so,
opens a fresh socket and greets again.
"""

import contextlib
import itertools
import uuid
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.utils.monitor import parse_monitor_message

from loader_client.errors import LoaderError
from loader_protocol.addresses import ENCRYPTED, AccessError, endpoint
from loader_protocol.codec import ProtocolError, decode, encode
from loader_protocol.keys import HANDSHAKE_FAILED, Key, explain_rejection, read_key
from loader_protocol.messages import BEAT_SECONDS, Batch, Bye, Hello, Message, Welcome

NO_ANSWER = "no server answers"

_RETRY_SECONDS = 0.1
_PATIENCE_SECONDS = 10 * BEAT_SECONDS
_REJECTIONS = 5
"""A server that dies during the handshake looks like one that rejects the key, but not this often."""
_numbers = itertools.count()


class Link:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, key_file: Path) -> None:
        self.address = address
        self.welcome: Welcome | None = None
        """Set while the link is up."""
        self.trouble = NO_ANSWER
        self._context = context
        self._key_file = key_file
        # ZeroMQ would give links that open in the same instant to one I/O thread.
        self._affinity = 1 << next(_numbers) % int(context.get(zmq.IO_THREADS))
        self.sockets: list[zmq.Socket[bytes]] = []
        """The connection and its monitor, or nothing while the link rests."""
        self._deadline = 0.0
        self._patience = _PATIENCE_SECONDS
        self._rejections = 0

    def send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # The connection has just broken, as the monitor will tell.
            self.sockets[0].send(encode(message)[0], zmq.NOBLOCK)

    def receive(self, now: float) -> Iterator[Message]:
        """The messages that have arrived, for as long as the link stays open."""
        while self.sockets and int(self.sockets[0].get(zmq.EVENTS)) & zmq.POLLIN:
            frames = self.sockets[0].recv_multipart(copy=False)
            try:
                message = decode([frame.buffer for frame in frames])
            except ProtocolError as error:
                raise LoaderError(f"Cannot talk to the server at {self.address}: {error}") from None
            if isinstance(message, Batch):
                self._patience = _PATIENCE_SECONDS
            self._deadline, self._rejections = now + self._patience, 0
            yield message

    def watch(self, now: float) -> None:
        """Read the monitor, and rest if the connection is gone."""
        event = parse_monitor_message(self.sockets[1].recv_multipart())["event"]
        if not event & HANDSHAKE_FAILED:
            self.rest(now, NO_ANSWER)
            return
        self.rest(now, explain_rejection(self.address, self._key_file))
        self._rejections += 1

    @property
    def rejected(self) -> bool:
        return self._rejections >= _REJECTIONS

    def tick(self, now: float, hello: Hello) -> None:
        if now < self._deadline:
            return
        if self.sockets:
            if self.welcome:  # Beats may be stuck behind a large batch on a slow network.
                self._patience *= 2
            self.rest(now, "the server has gone silent" if self.welcome else self.trouble)
        else:
            self._open()
            self._deadline = now + self._patience
            self.send(hello)

    def rest(self, now: float, trouble: str, seconds: float = _RETRY_SECONDS) -> None:
        """Close the connection, and try again after a while."""
        self.close()
        self.trouble, self._deadline = trouble, now + seconds

    def close(self) -> None:
        if self.sockets:
            connection, monitor = self.sockets
            if self.welcome:
                self.send(Bye())
            connection.disable_monitor()
            monitor.close(linger=0)
            connection.close(linger=100 if self.welcome else 0)
        self.sockets, self.welcome = [], None

    def _open(self) -> None:
        socket = self._context.socket(zmq.DEALER)
        socket.sndhwm = socket.rcvhwm = 0  # What is in flight is bounded by the prefetch.
        socket.reconnect_ivl = -1
        socket.affinity = self._affinity
        socket.ipv6 = "[" in self.address
        if self.address.startswith(ENCRYPTED):
            for option, value in self._key().client_options().items():
                socket.set(option, value)
        monitor = socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | HANDSHAKE_FAILED,
            f"inproc://monitor-{uuid.uuid4()}",
        )
        self.sockets = [socket, monitor]
        try:
            socket.connect(endpoint(self.address))
        except zmq.ZMQError:
            raise LoaderError(f"{self.address} is not an address. Write it as tcp://HOST:PORT.") from None

    def _key(self) -> Key:
        try:
            return read_key(self._key_file)
        except AccessError:  # A server that is yet to start will make the file.
            return Key.random()
