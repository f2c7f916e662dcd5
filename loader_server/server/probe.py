"""Asks a running server for its report."""

import contextlib

import zmq

from loader_protocol.addresses import ENCRYPTED, AccessError
from loader_protocol.codec import ProtocolError
from loader_protocol.dealer import Dealer
from loader_protocol.keys import explain_rejection, key_path, read_key
from loader_protocol.messages import Status
from loader_protocol.report import Report
from loader_server.errors import ServerError


def ask_report(address: str, key_file: str | None = None, timeout: float = 5.0) -> Report:
    with zmq.Context() as context, contextlib.closing(Dealer(context)) as dealer:
        try:
            dealer.connect(address, read_key(key_path(key_file)) if address.startswith(ENCRYPTED) else None)
            dealer.send(Status())
            readable, _, _ = zmq.select([dealer.socket, dealer.monitor], [], [], timeout)
            if dealer.monitor in readable:
                raise AccessError(f"{explain_rejection(address, key_path(key_file))}.")
            answer = dealer.receive() if readable else None
        except (AccessError, ProtocolError, zmq.ZMQError) as error:
            raise ServerError(f"Cannot ask the server at {address}: {error}") from None
    if not isinstance(answer, Report):
        raise ServerError(f"No server answered at {address} within {timeout:g} s. Is one running?")
    return answer
