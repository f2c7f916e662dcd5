"""python -m benchmarks.chaos: kills and freezes workers, their fork server, the server and trainers at random.

It also adds photos, edits comments, and starts trainers whose files are missing.

It passes if every trainer's stream has the digest of an undisturbed run. The seed fixes the blows and their
order; where each lands in the stream is up to the clock.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import logging
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.rig import PATIENCE, Rig, open_rig, wait_for
from loader_client import LoaderError, RemoteDataset

TRAINERS = [("large", 0, 8), ("large", 0, 13), ("small", 0, 32), ("small", 1, 7)]
"""Dataset, seed and batch size. The first two share their samples."""
BLOWS = {
    ("kill", "worker"): 30, ("stop", "worker"): 12, ("hang", "worker"): 3,
    ("kill", "fork server"): 7, ("stop", "fork server"): 3,
    ("kill", "server"): 7, ("end", "server"): 3, ("stop", "server"): 7,
    ("kill", "trainer"): 18, ("stop", "trainer"): 10,
    ("add", "photo"): 4, ("comment", "config"): 4, ("fail", "trainer"): 4,
}  # fmt: skip
"""With their weights. "stop" is SIGSTOP for a moment, "hang" is SIGSTOP for good, and "end" is SIGTERM.

An edit is followed by the loss of the fork server, which must then build what it built before."""
_CHECKPOINT_STEPS = 3
_PAUSE = 0.02


class Outcome(NamedTuple):
    steps: int
    digest: str
    undisturbed: str


def plan_blows(count: int, seed: int) -> list[tuple[str, str]]:
    """Every kind once, and the rest by weight."""
    draw = random.Random(seed)
    blows = [*BLOWS, *draw.choices(list(BLOWS), list(BLOWS.values()), k=max(0, count - len(BLOWS)))]
    return draw.sample(blows, count)


def _checkpoints(address: str, number: int, saved: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A trainer's checkpoint after each step. Its digest covers all batches since the very first."""
    name, seed, batch_size = TRAINERS[number]
    with RemoteDataset(
        address, name, batch_size=batch_size, shuffle=True, seed=seed, timeout=PATIENCE
    ) as data:
        steps, digest = (saved["steps"], saved["digest"]) if saved else (0, "")
        data.set_epoch(0)
        if saved:
            data.load_state_dict(saved["data"])
        while True:
            for images, labels in data:
                content = digest.encode() + images.numpy().tobytes() + labels.numpy().tobytes()
                steps, digest = steps + 1, hashlib.sha256(content).hexdigest()
                yield {"steps": steps, "digest": digest, "data": data.state_dict()}


def _load(path: Path) -> dict[str, Any] | None:
    return json.loads(path.read_text()) if path.exists() else None


def _train(address: str, number: int, path: Path) -> None:
    logging.getLogger("loader_client").setLevel(logging.ERROR)
    for checkpoint in _checkpoints(address, number, _load(path)):
        if checkpoint["steps"] % _CHECKPOINT_STEPS == 0:
            path.with_suffix(".new").write_text(json.dumps(checkpoint))
            path.with_suffix(".new").replace(path)
        time.sleep(_PAUSE)


def _fail(address: str) -> None:
    logging.getLogger("loader_client").setLevel(logging.ERROR)
    with contextlib.suppress(LoaderError):
        list(RemoteDataset(address, "missing", batch_size=64, shuffle=True, timeout=PATIENCE))


class _Storm:
    def __init__(self, rig: Rig, seed: int) -> None:
        self._rig = rig
        self._draw = random.Random(seed)
        self._added: list[Path] = []
        self._paths = [rig.folder / f"trainer{number}.json" for number in range(len(TRAINERS))]
        self._trainers = [rig.fork(_train, rig.address, *entry) for entry in enumerate(self._paths)]

    def strike(self, how: str, whom: str) -> None:
        rig, number = self._rig, self._draw.randrange(len(TRAINERS))
        if how == "fail":
            rig.fork(_fail, rig.address)
            return
        if how in ("add", "comment"):
            self._edit(how)
            how, whom = "kill", "fork server"
        frozen, rest = self._draw.uniform(0, 0.25), self._draw.uniform(0, 0.15)
        victim = wait_for(lambda: self._freeze(whom, number), f"a {whom}")
        time.sleep(frozen)  # Work piles up on the victim, so that some is lost with it.
        with contextlib.suppress(psutil.NoSuchProcess):
            if how in ("kill", "end"):
                victim.send_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)
            if how != "hang":
                victim.resume()
        if how != "stop" and whom == "server":
            rig.server.wait(PATIENCE)
            while self._added:  # A new server would list them, and so be another dataset.
                self._added.pop().unlink()
            rig.start_server()
        elif how != "stop" and whom == "trainer":
            self._trainers[number].join()
            self._trainers[number] = rig.fork(_train, rig.address, number, self._paths[number])
        time.sleep(rest)

    def await_progress(self) -> list[dict[str, Any]]:
        """Wait until every trainer has saved a later checkpoint, and give those."""

        def later(path: Path, before: dict[str, Any] | None) -> dict[str, Any]:
            def saved() -> dict[str, Any] | None:
                self._check_trainers()
                return now if (now := _load(path)) != before else None

            return wait_for(saved, path.stem)

        return list(map(later, self._paths, [_load(path) for path in self._paths]))

    def _edit(self, how: str) -> None:
        self._rig.report()
        if how == "add":
            self._added.append(self._rig.folder / "photos" / "0" / f"added{len(self._added)}.jpg")
            self._added[-1].write_bytes(self._added[-1].with_name("0.jpg").read_bytes())
        else:
            edited = self._rig.config.with_suffix(".new")
            edited.write_text(f"{self._rig.config.read_text()}\n# A comment.")
            edited.replace(self._rig.config)

    def _freeze(self, whom: str, number: int) -> psutil.Process | None:
        self._check_trainers()
        workers = self._rig.report().loaders
        with contextlib.suppress(psutil.NoSuchProcess):  # The last blow is still taking effect.
            worker = psutil.Process(workers[number % len(workers)])
            if worker.ppid() in [child.pid for child in psutil.Process(self._rig.server.pid).children()]:
                pids = {"worker": worker.pid, "fork server": worker.ppid(), "server": self._rig.server.pid}
                victim = psutil.Process(pids.get(whom) or self._trainers[number].pid)
                victim.suspend()
                return victim
        return None

    def _check_trainers(self) -> None:
        if not all(trainer.is_alive() for trainer in self._trainers):
            raise RuntimeError("A trainer has failed by itself.")


def chaos(blows: list[tuple[str, str]], seed: int) -> list[Outcome]:
    with open_rig(workers=3, sample_timeout=2, cache={"window": "4MB"}) as rig:
        storm = _Storm(rig, seed)
        for number, blow in enumerate(blows):
            if number % 5 == 0:
                storm.await_progress()
            storm.strike(*blow)
        for _ in range(3):  # Past whatever was prefetched before the last blow.
            finals = storm.await_progress()
    with open_rig(workers=1) as rig:
        rig.report()
        outcomes = []
        for number, final in enumerate(finals):
            with contextlib.closing(_checkpoints(rig.address, number, None)) as calm:
                same_step = next(itertools.islice(calm, final["steps"] - 1, None))
            outcomes.append(Outcome(final["steps"], final["digest"], same_step["digest"]))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--blows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    blows, began = plan_blows(options.blows, options.seed), time.monotonic()
    print(", ".join(f"{count} {how} {whom}" for (how, whom), count in sorted(Counter(blows).items())))
    outcomes = chaos(blows, options.seed)
    for number, (steps, digest, undisturbed) in enumerate(outcomes):
        print(f"trainer {number}: {steps:,} steps, digest {digest[:12]}, undisturbed {undisturbed[:12]}")
    same = all(outcome.digest == outcome.undisturbed for outcome in outcomes)
    print(f"Verdict after {time.monotonic() - began:.0f} s:", "identical" if same else "DIFFERENT")
    sys.exit(not same)


if __name__ == "__main__":
    main()
