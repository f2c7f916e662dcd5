"""Asks a running server for its report."""

import zmq

from loader_protocol.addresses import ENCRYPTED, AccessError, endpoint
from loader_protocol.codec import ProtocolError, decode, encode
from loader_protocol.keys import key_path, read_key
from loader_protocol.messages import Status
from loader_protocol.report import Report
from loader_server.errors import ServerError


def ask_report(address: str, key_file: str | None = None, timeout: float = 5.0) -> Report:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.ipv6 = 0, "[" in address
        try:
            if address.startswith(ENCRYPTED):
                for option, value in read_key(key_path(key_file)).client_options().items():
                    socket.set(option, value)
            socket.connect(endpoint(address))
            socket.send_multipart(encode(Status()))
            answer = decode(socket.recv_multipart()) if socket.poll(int(timeout * 1000)) else None
        except (AccessError, ProtocolError, zmq.ZMQError) as error:
            raise ServerError(f"Cannot ask the server at {address}: {error}") from None
    if not isinstance(answer, Report):
        key = ", and does it have the same key" if address.startswith(ENCRYPTED) else ""
        raise ServerError(f"No server answered at {address} within {timeout:g} s. Is one running{key}?")
    return answer
