"""Asks a running server for its report."""

import contextlib

import zmq

from loader_protocol.addresses import ENCRYPTED, AccessError, endpoint
from loader_protocol.codec import ProtocolError, decode, encode
from loader_protocol.keys import HANDSHAKE_FAILED, explain_rejection, key_path, read_key
from loader_protocol.messages import Status
from loader_protocol.report import Report
from loader_server.errors import ServerError


def ask_report(address: str, key_file: str | None = None, timeout: float = 5.0) -> Report:
    with (
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
        socket.get_monitor_socket(HANDSHAKE_FAILED) as monitor,
    ):
        socket.linger, socket.ipv6 = 0, "[" in address
        try:
            if address.startswith(ENCRYPTED):
                for option, value in read_key(key_path(key_file)).client_options().items():
                    socket.set(option, value)
            socket.connect(endpoint(address))
            with contextlib.suppress(zmq.Again):  # The handshake has failed already.
                socket.send_multipart(encode(Status()), zmq.NOBLOCK)
            ready = dict(zmq.zmq_poll([(socket, zmq.POLLIN), (monitor, zmq.POLLIN)], int(timeout * 1000)))
            if monitor in ready:
                raise AccessError(f"{explain_rejection(address, key_path(key_file))}.")
            answer = decode(socket.recv_multipart()) if ready else None
        except (AccessError, ProtocolError, zmq.ZMQError) as error:
            raise ServerError(f"Cannot ask the server at {address}: {error}") from None
        finally:
            socket.disable_monitor()
    if not isinstance(answer, Report):
        raise ServerError(f"No server answered at {address} within {timeout:g} s. Is one running?")
    return answer
