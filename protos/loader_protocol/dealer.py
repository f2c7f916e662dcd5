"""The client's socket, for a trainer and for whoever asks a server for its report."""

import contextlib
import uuid

import zmq

from loader_protocol.addresses import endpoint
from loader_protocol.codec import decode, encode
from loader_protocol.keys import Key
from loader_protocol.messages import FromClient, Message

HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Dealer:
    """A DEALER socket with a monitor, without which a client with the wrong key would see only silence."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], events: int = HANDSHAKE_FAILED) -> None:
        self.socket = context.socket(zmq.DEALER)
        self.monitor = self.socket.get_monitor_socket(events, f"inproc://monitor-{uuid.uuid4()}")

    def connect(self, address: str, key: Key | None) -> None:
        self.socket.ipv6 = "[" in address
        if key:
            for option, value in key.client_options().items():
                self.socket.set(option, value)
        self.socket.connect(endpoint(address))

    def send(self, message: FromClient) -> None:
        with contextlib.suppress(zmq.Again):  # The connection has just broken, as the monitor will tell.
            self.socket.send(encode(message)[0], zmq.NOBLOCK)

    def receive(self) -> Message:
        return decode([frame.buffer for frame in self.socket.recv_multipart(copy=False)])

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close(linger=linger_ms)
