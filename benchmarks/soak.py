"""python -m benchmarks.soak: do memory, descriptors and threads stay flat while trainers come and go?

One trainer stays throughout. One process runs short experiments, each with a RemoteDataset of its own.
Visitors arrive, and then leave, are killed, or are frozen and then killed.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil

from benchmarks.rig import Rig, open_rig
from benchmarks.usage import cpu_seconds, family, megabytes
from loader_client import RemoteDataset

SLACK = {"MB": 8.0, "descriptors": 6.0, "threads": 3.0}
"""What one connection that is open at the moment of a reading accounts for."""
_READINGS = 120
_VISIT_SECONDS = 3.0


class Trend(NamedTuple):
    who: str
    unit: str
    early: float
    late: float

    @property
    def flat(self) -> bool:
        return self.late <= self.early + SLACK[self.unit]


def trend(who: str, unit: str, readings: list[float]) -> Trend:
    """Medians of the second and the last quarter. In the first, the window and the caches fill."""
    quarter = len(readings) // 4
    early, late = readings[quarter : 2 * quarter], readings[-quarter:]
    return Trend(who, unit, statistics.median(early), statistics.median(late))


def _train(address: str, name: str, seed: int, pause: float, batches: int | None = None) -> None:
    data = RemoteDataset(address, name, batch_size=16, shuffle=True, seed=seed)
    data.set_epoch(0)
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(data)), batches):
        time.sleep(pause)


def _experiments(address: str, pause: float, count: Any) -> None:
    while True:
        _train(address, ("small", "large")[count.value % 2], count.value % 7, pause, 5 + count.value % 11)
        count.value += 1


def _read(processes: set[psutil.Process], memory: str) -> dict[str, float]:
    return {
        "MB": sum(megabytes(processes, memory)),
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def _visit(rig: Rig, number: int, pause: float) -> BaseProcess:
    draw = random.Random(number)
    batches = draw.choice([10, None, None])
    return rig.fork(_train, rig.address, draw.choice(["small", "large"]), draw.randrange(3), pause, batches)


def soak(seconds: float, pause: float) -> tuple[list[Trend], str]:
    """The trends, and a line on how much was done."""
    with open_rig(workers=2, cache={"memory": 0, "window": "16MB"}) as rig:
        rig.report()
        count = multiprocessing.RawValue("q")
        residents = {
            "long trainer": rig.fork(_train, rig.address, "large", 0, pause),
            "experiments": rig.fork(_experiments, rig.address, pause, count),
        }
        server_process = psutil.Process(rig.server.pid)
        # A forked trainer's share of its parent's pages moves with the visitors, so it goes by resident size.
        watched = {
            "server": ({server_process}, "pss"),
            "fork server and workers": (family([server_process.pid]) - {server_process}, "pss"),
        }
        watched |= {who: ({psutil.Process(child.pid)}, "rss") for who, child in residents.items()}
        readings: dict[tuple[str, str], list[float]] = {}
        began, visits, visitor = time.monotonic(), 0, _visit(rig, 0, pause)
        spent = cpu_seconds(family([os.getpid()]))
        while (elapsed := time.monotonic() - began) < seconds or len(readings["server", "MB"]) < 4:
            time.sleep(min(seconds / _READINGS, _VISIT_SECONDS / 3))
            if elapsed > (visits + 1) * _VISIT_SECONDS:
                visitor.kill()
                visitor.join()
                visits += 1
                visitor = _visit(rig, visits, pause)
            elif visits % 3 == 2 and elapsed > (visits + 0.5) * _VISIT_SECONDS and visitor.is_alive():
                psutil.Process(visitor.pid).send_signal(signal.SIGSTOP)
            if elapsed >= len(readings.get(("server", "MB"), ())) * seconds / _READINGS:
                for who, (processes, memory) in watched.items():
                    for unit, value in _read(processes, memory).items():
                        readings.setdefault((who, unit), []).append(value)
        report = rig.report()
        if report.restarts or not all(child.is_alive() for child in residents.values()):
            raise RuntimeError("A worker or a trainer that should have stayed has ended.")
        load = (cpu_seconds(family([os.getpid()])) - spent) / elapsed
    summary = (
        f"{elapsed / 60:.1f} minutes, {report.delivered:,} samples, {count.value:,} experiments, "
        f"{visits:,} visitors, {load:.0%} of a core"
    )
    return [trend(who, unit, values) for (who, unit), values in readings.items()], summary


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--pause", type=float, default=0, help="seconds after each batch; 0.25 takes about a tenth of a core"
    )
    options = parser.parse_args()
    trends, summary = soak(60 * options.minutes, options.pause)
    print(summary)
    print(f"{'':34}{'2nd quarter':>12}{'last':>9}")
    for each in trends:
        print(
            f"{each.who:22}{each.unit:12}{each.early:12.1f}{each.late:9.1f}{'' if each.flat else '  grows'}"
        )
    flat = all(each.flat for each in trends)
    print("Verdict:", "flat" if flat else "NOT flat")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
