"""One connection to one server, made anew whenever it fails.

ZeroMQ reconnects silently and loses what was in flight, so that is turned off: a link that breaks says so,
opens a fresh socket and greets again.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.utils.monitor import parse_monitor_message

from loader_client.errors import LoaderError
from loader_client.receive.spread import Lane
from loader_protocol.addresses import ENCRYPTED, AccessError
from loader_protocol.codec import ProtocolError
from loader_protocol.dealer import HANDSHAKE_FAILED, Dealer
from loader_protocol.keys import Key, explain_rejection, read_key
from loader_protocol.messages import BEAT_SECONDS, Batch, Bye, Hello, Message

NO_ANSWER = "no server answers"

_RETRY_SECONDS = 0.1
_SILENCE_SECONDS = 10 * BEAT_SECONDS
_link_numbers = itertools.count()


class Link:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, key_file: Path) -> None:
        self.address = address
        self.dealer: Dealer | None = None
        """None while the link waits to reconnect."""
        self.welcomed = False
        self.lane: Lane | None = None
        """Set while the link takes requests. An address that only lists members takes none."""
        self.trouble = NO_ANSWER
        self._context = context
        self._key_file = key_file
        # ZeroMQ would give links that open in the same instant to one I/O thread.
        self._affinity = 1 << next(_link_numbers) % int(context.get(zmq.IO_THREADS))
        self._deadline = 0.0
        self._silence_limit = _SILENCE_SECONDS
        self.rejections = 0

    def receive(self, now: float) -> Iterator[Message]:
        """The messages that have arrived, for as long as the link stays open."""
        while self.dealer and int(self.dealer.socket.get(zmq.EVENTS)) & zmq.POLLIN:
            try:
                message = self.dealer.receive()
            except ProtocolError as error:
                raise LoaderError(f"Cannot talk to the server at {self.address}: {error}") from None
            if isinstance(message, Batch):
                self._silence_limit = _SILENCE_SECONDS
            self._deadline, self.rejections = now + self._silence_limit, 0
            yield message

    def read_monitor(self, now: float) -> None:
        """Every event that the monitor reports means that the connection is gone."""
        assert self.dealer
        if parse_monitor_message(self.dealer.monitor.recv_multipart())["event"] & HANDSHAKE_FAILED:
            self.rejections += 1
            self.reconnect_later(now, explain_rejection(self.address, self._key_file))
        else:
            self.reconnect_later(now, NO_ANSWER)

    def tick(self, now: float, hello: Hello) -> None:
        if now < self._deadline:
            return
        if self.welcomed:
            self._silence_limit *= 2  # Beats may be stuck behind a large batch on a slow network.
            self.reconnect_later(now, "the server has gone silent")
        elif self.dealer:
            self.reconnect_later(now, self.trouble)
        else:
            self._connect(hello)
            self._deadline = now + self._silence_limit

    def reconnect_later(self, now: float, trouble: str, seconds: float = _RETRY_SECONDS) -> None:
        self.close()
        self.trouble, self._deadline = trouble, now + seconds

    def close(self) -> None:
        if self.dealer:
            if self.welcomed:
                self.dealer.send(Bye())
            self.dealer.close(linger_ms=100 if self.welcomed else 0)
        self.dealer, self.welcomed, self.lane = None, False, None

    def _connect(self, hello: Hello) -> None:
        try:
            key = read_key(self._key_file) if self.address.startswith(ENCRYPTED) else None
        except AccessError:  # A server that is yet to start will make the file.
            key = Key.random()
        self.dealer = Dealer(self._context, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | HANDSHAKE_FAILED)
        socket = self.dealer.socket
        socket.sndhwm = socket.rcvhwm = 0  # What is in flight is bounded by the prefetch.
        socket.reconnect_ivl = -1
        socket.affinity = self._affinity
        try:
            self.dealer.connect(self.address, key)
        except zmq.ZMQError:
            raise LoaderError(f"{self.address} is not an address. Write it as tcp://HOST:PORT.") from None
        self.dealer.send(hello)
