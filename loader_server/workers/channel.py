"""Messages over a socket pair between the server and one of its children."""

import contextlib
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16


class Channel:
    """The server's end does not block, so a child that is frozen in mid-message cannot freeze the server."""

    def __init__(self, end: socket.socket, *, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket = end
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def backlog(self) -> bool:
        return bool(self._unsent)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, protocol=5)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                while self._unsent:
                    del self._unsent[: self.socket.send(self._unsent)]
        except ConnectionError:  # The other side is gone, as the next read will tell.
            self._unsent.clear()

    def receive(self) -> list[Any]:
        """Read once, and give the messages that are now whole. Raises `EOFError` if the other side is gone."""
        try:
            data = self.socket.recv(max(_READ_BYTES, len(self._received)))
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        buffer, messages = self._received, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
