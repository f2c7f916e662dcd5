"""A TCP relay on loopback that delays both directions: `python -m benchmarks.relay PORT ROUND_TRIP_MS`.

It prints the port that it listens on, and ends when its standard input does.
"""

import contextlib
import queue
import socket
import sys
import threading
import time

_READ_BYTES = 1 << 20


def _spawn(function, *arguments) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
    """Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth."""
    waiting: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (item := waiting.get())[1]:
                if (early := item[0] - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(item[1])
            sink.shutdown(socket.SHUT_RDWR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _spawn(deliver)
    with contextlib.suppress(OSError):
        while data := source.recv(_READ_BYTES):
            waiting.put((time.monotonic() + delay, data))
    waiting.put((0.0, b""))


def _accept(listener: socket.socket, port: int, delay: float) -> None:
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        _spawn(_carry, near, far, delay)
        _spawn(_carry, far, near, delay)


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0))
    _spawn(_accept, listening, int(sys.argv[1]), float(sys.argv[2]) / 2000)
    print(listening.getsockname()[1], flush=True)
    sys.stdin.read()
