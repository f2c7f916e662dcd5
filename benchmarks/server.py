"""The server alone: images a second for each core that it uses, serving from its window.

    python -m benchmarks.server [--readers 1 4] [--workers 2]

The readers speak the protocol themselves and drop each reply, so that they leave the server most of the CPU.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import zmq
from PIL import Image

import loader_server
from loader_protocol.codec import decode, encode
from loader_protocol.messages import Batch, Hello, Request

SAMPLES, BATCH, AHEAD = 1280, 64, 4


class Reader:
    def __init__(self, address: str) -> None:
        np.empty(31 << 20, np.uint8)  # As the client does, so that glibc keeps the frames' memory.
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.connect(address)
        self._socket.send_multipart(encode(Hello()))
        self._asked = 0

    def read(self, seconds: float) -> None:
        """Go round one epoch for this long, and at least once."""
        deadline, pending = time.monotonic() + seconds, 0
        while pending or self._wants_more(deadline):
            while pending < AHEAD and self._wants_more(deadline):
                keys = (np.arange(BATCH, dtype="<i8") + self._asked * BATCH % SAMPLES).tobytes()
                self._socket.send_multipart(encode(Request(self._asked, 0, 0, keys, keys)))
                self._asked, pending = self._asked + 1, pending + 1
            frames = self._socket.recv_multipart(copy=False)
            pending -= isinstance(decode([frame.buffer for frame in frames]), Batch)

    def _wants_more(self, deadline: float) -> bool:
        return self._asked * BATCH < SAMPLES or time.monotonic() < deadline


def measure(server: loader_server.Server, readers: int, seconds: float) -> tuple[float, float, int]:
    """Images a second, images a CPU second of the server, and how many of its threads did over a tenth."""
    server_process = psutil.Process(server.pid)

    def spent() -> dict[int, float]:
        return {thread.id: thread.user_time + thread.system_time for thread in server_process.threads()}

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda: Reader(server.address).read(seconds + 1)) for _ in range(readers)]
    for child in children:
        child.start()
    time.sleep(0.5)
    before, cpu_before, began = server.status(), spent(), time.monotonic()
    time.sleep(seconds)
    after, cpu_after, elapsed = server.status(), spent(), time.monotonic() - began
    for child in children:
        child.join()
    if after["made"] != before["made"]:
        raise RuntimeError("The workers were busy during the run, so it does not time the server alone.")
    images = after["delivered"] - before["delivered"]
    cpu = [cpu_after[thread] - cpu_before.get(thread, 0) for thread in cpu_after]
    return images / elapsed, images / sum(cpu), sum(part > sum(cpu) / 10 for part in cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--readers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--workers", type=int, default=2, help="The server's I/O threads grow with this.")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
        for number in range(SAMPLES):
            Image.fromarray(noise).save(Path(folder, f"{number}.jpg"))
        config = {
            "cache": {"memory": 0, "window": "1GB"},
            "datasets": {"data": {"source": {"type": "image_folder", "root": folder}}},
        }
        with loader_server.start(config, workers=options.workers) as server:
            keeper = Reader(server.address)  # The window is kept while a trainer is connected.
            keeper.read(0)
            for readers in options.readers:
                runs = [measure(server, readers, options.seconds) for _ in range(options.runs)]
                rate, per_core, threads = map(statistics.median, zip(*runs, strict=True))
                print(
                    f"{readers} readers: {rate:,.0f} images/s, {per_core:,.0f} a core, {threads:g} busy threads"
                )


if __name__ == "__main__":
    main()
