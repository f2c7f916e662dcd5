"""Several servers, a slower network, and the cost of encryption, on one machine. See docs/cluster.md."""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import loader_server
from benchmarks.data import open_data, read_through
from benchmarks.usage import cpu_seconds
from benchmarks.workloads import WORKLOADS
from loader_client import RemoteDataset
from loader_client.receive import servers as fleet

CURVE, PLAIN = "tcp://127.0.0.1:0", "tcp+plain://127.0.0.1:0"
WAITING = {
    "workers": 4,
    "datasets": {"data": {"source": {"type": "python", "factory": "benchmarks.waiting:Waiting"}}},
}
BATCH = 64
COPIES = 1280
COLUMNS = ["Images/s", "Trainer µs", "its busiest thread", "Server µs", "its busiest thread", "Workers µs"]
_seeds = itertools.count(1)  # A new one for every run, so that none is replayed from the window.


class Setup(NamedTuple):
    name: str
    addresses: list[str]
    server_pids: list[int]
    """The servers' process ids."""
    baseline: str = ""
    target: float = 0.0
    lanes: int = fleet.MAX_LANES
    """The most connections that the trainer may open to a server."""


class Bench(contextlib.ExitStack):
    def __init__(self, photos: Path | None, work: Path) -> None:
        super().__init__()
        self._photos, self._work = photos, work

    def start(self, *configs: dict[str, Any]) -> list[loader_server.Server]:
        with ThreadPoolExecutor() as threads:
            return [self.enter_context(server) for server in threads.map(loader_server.start, configs)]

    def photo_servers(self, *settings: dict[str, Any]) -> list[loader_server.Server]:
        """Each has served one epoch, so its cache is full if it has one."""
        if self._photos is None:
            raise SystemExit("This case needs --photos FOLDER.")
        folder = open_data(self._photos, self._work, COPIES).build("folder")
        read_through(folder)
        data = {
            "source": {"type": "image_folder", "root": str(folder)},
            "transforms": WORKLOADS["crop"].transforms,
        }
        servers = self.start(*({"workers": 2, "datasets": {"data": data}, **each} for each in settings))
        for server in servers:
            with RemoteDataset(server.address, batch_size=BATCH) as dataset:
                sum(1 for _ in dataset)
        return servers

    def delayed(self, name: str, server: loader_server.Server) -> Iterator[Setup]:
        """Both go through a relay, so that they differ by the delay alone."""
        start, _, port = server.addresses[1].rpartition(":")
        for milliseconds, *claim in ((0,), (2, f"{name}, +0 ms", 0.9)):
            command = [sys.executable, "-m", "benchmarks.relay", port, str(milliseconds)]
            relay = self.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            self.callback(relay.terminate)
            address = f"{start}:{int(relay.stdout.readline())}"
            yield Setup(f"{name}, +{milliseconds} ms", [address], [server.pid], *claim)


def over(name: str, servers: list[loader_server.Server], *claim: Any) -> Setup:
    return Setup(
        name, [server.addresses[-1] for server in servers], [server.pid for server in servers], *claim
    )


def scaling(addresses: list[str], server_pids: list[int], everyone: list[str]) -> Iterator[Setup]:
    one = "latency-bound, 1 server"
    yield Setup(one, addresses[:1], server_pids[:1])
    yield Setup("latency-bound, 2 servers", addresses[:2], server_pids[:2], one, 1.8)
    yield Setup("latency-bound, 4 servers", everyone, server_pids, one, 3.5)


def scale(bench: Bench) -> Iterator[Setup]:
    _, addresses, server_pids, *_ = over("", bench.start(*[{**WAITING, "address": CURVE}] * 4))
    return scaling(addresses, server_pids, addresses)


def scale_ray(bench: Bench) -> Iterator[Setup]:
    """The same on the tests' Ray cluster, which needs root, Ray and pytest."""
    from tests.cluster.network import Network
    from tests.cluster.ray_cluster import RayCluster
    from tests.kit import wait_until

    network = bench.enter_context(contextlib.closing(Network()))
    ray = RayCluster(network)
    nodes = [ray.add(f"node{number}", cpus=WAITING["workers"]) for number in range(4)]
    shutil.copytree(Path(__file__).parent, network.folder / "benchmarks")
    (network.folder / "data.yaml").write_text(json.dumps(WAITING))
    ray.serve(network.folder / "data.yaml")
    wait_until(lambda: ray.log.read_text().count("serves at") == len(nodes), 120)
    bench.enter_context(network.switch.inside())
    server_pids = [node.processes("server.running")[0].pid for node in nodes]
    return scaling([f"tcp://{node.ip}:5556" for node in nodes], server_pids, [f"tcp://{ray.head.ip}:5555"])


def delay(bench: Bench) -> Iterator[Setup]:
    [server] = bench.photo_servers({"address": CURVE})
    yield from bench.delayed("cached photos", server)


def delay_waiting(bench: Bench) -> Iterator[Setup]:
    [server] = bench.start({**WAITING, "address": CURVE})
    yield from bench.delayed("latency-bound", server)


def wire(bench: Bench) -> Iterator[Setup]:
    uncached = {"address": CURVE, "cache": {"memory": 0}}
    plain, second, curve, cold = bench.photo_servers(*[{"address": PLAIN}] * 2, {"address": CURVE}, uncached)
    yield Setup("local socket", [plain.address], [plain.pid])
    yield over("plain", [plain], "local socket")
    yield over("plain, 2 servers", [plain, second], "local socket")
    yield over("CURVE", [curve], "local socket")
    yield over("CURVE, no cache", [cold], "local socket")


def lanes(bench: Bench) -> Iterator[Setup]:
    """A server asks for one connection for every 8 workers."""
    large = bench.photo_servers({"address": CURVE, "workers": 25})
    yield over("CURVE, 1 connection", large)._replace(lanes=1)
    yield over("CURVE, 4 connections", large, "CURVE, 1 connection")


CASES: dict[str, Callable[[Bench], Iterator[Setup]]] = {
    case.__name__.replace("_", "-"): case for case in (scale, scale_ray, delay, delay_waiting, wire, lanes)
}


def thread_seconds(pids: list[int]) -> dict[int, float]:
    return {t.id: t.user_time + t.system_time for pid in pids for t in psutil.Process(pid).threads()}


def measure(setup: Setup, seconds: float) -> list[float]:
    """One value for each of `COLUMNS`. The clock starts once the prefetched batches have been taken."""
    fleet.MAX_LANES = setup.lanes
    groups = [os.getpid()], setup.server_pids
    workers = [child for pid in setup.server_pids for child in psutil.Process(pid).children(recursive=True)]
    with RemoteDataset(setup.addresses, batch_size=BATCH, shuffle=True, seed=next(_seeds)) as dataset:
        batches = itertools.chain.from_iterable(itertools.repeat(dataset))
        sum(1 for _ in itertools.islice(batches, 4))
        before, workers_before = list(map(thread_seconds, groups)), cpu_seconds(workers)
        images, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            images += len(next(batches)[0])
        used = []
        for earlier, later in zip(before, map(thread_seconds, groups), strict=True):
            threads = [total - earlier.get(thread, 0.0) for thread, total in later.items()]
            used += [sum(threads), max(threads)]
        used.append(cpu_seconds(workers) - workers_before)
        if dataset.stats()["shared"]:
            raise SystemExit(f"{setup.name}: samples were replayed, so the run does not count.")
    return [images / elapsed, *(1e6 * each / images for each in used)]


def compare(setups: list[Setup], seconds: float, runs: int) -> bool:
    """Print a table of medians over interleaved runs, and say whether every target was met."""
    taken: dict[str, list[list[float]]] = {setup.name: [] for setup in setups}
    for run in range(runs):
        for setup in setups[:: -1 if run % 2 else 1]:
            taken[setup.name].append(measure(setup, seconds))
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in taken.items()}
    print("", "Setup", *COLUMNS, "Ratio", "\n" + "|---" * (len(COLUMNS) + 2) + "|", sep="|")
    met = True
    for setup in setups:
        ratio = medians[setup.name][0] / medians[setup.baseline or setup.name][0]
        met &= ratio >= setup.target
        verdict = (
            f" ({'meets' if ratio >= setup.target else 'MISSES'} {setup.target})" if setup.target else ""
        )
        print(
            "",
            setup.name,
            *(f"{value:,.0f}" for value in medians[setup.name]),
            f"{ratio:.2f}{verdict}",
            "",
            sep="|",
        )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument(
        "--case", nargs="+", choices=CASES, default=[case for case in CASES if case != "scale-ray"]
    )
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, for delay, wire and lanes")
    parser.add_argument("--seconds", type=float, default=10.0, help="the length of a run")
    parser.add_argument("--runs", type=int, default=3)
    options, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as work:
        os.environ["LOADER_SERVER_KEY_FILE"] = f"{work}/key"
        for case in options.case:
            with Bench(options.photos, Path(work)) as bench:
                met &= compare(list(CASES[case](bench)), options.seconds, options.runs)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
