"""A Python that has imported torch, and forks a fresh process for each run.

Importing torch takes seconds, which over a hundred runs would add minutes. `Launcher` sends
this module's own process a line for each job, and reads a line of JSON back.
"""

import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from benchmarks import cgroups, usage
from benchmarks.loaders import LOADERS
from benchmarks.measurement import Job

GRACE = {"prepare": 1800, "measure": 600}  # seconds allowed beyond the timed stretch


class Launcher:
    def __init__(self, python: str) -> None:
        paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        self._python = python
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
                "NO_ALBUMENTATIONS_UPDATE": "1",
            },
        )
        self.installed: list[str] = self._answer()

    def ask(self, verb: str, job: Job) -> dict[str, Any]:
        """Have a job prepared or measured. The answer holds an "error" if that failed, or why it was "skipped"."""
        print(verb, job.to_json(), file=self._process.stdin, flush=True)
        return dict(self._answer())

    def close(self) -> None:
        self._process.communicate()

    def _answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise OSError(f"{self._python} stopped. It needs torch, torchvision and psutil.")


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print must not pass for an answer
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for module in ("torchvision", "benchmarks.run"):
        importlib.import_module(module)
    print(json.dumps([name for name in LOADERS if LOADERS[name].installed()]), file=answers)
    for line in sys.stdin:
        verb, job = line.split(" ", 1)
        print(json.dumps(_isolated(verb, Job.from_json(job))), file=answers)


def _isolated(verb: str, job: Job) -> dict[str, Any]:
    """Servers with one socket folder share their memory tier, so each run has a folder of its own."""
    limits = (job.memory_limit, job.measurement.throttle * 10**6) if verb == "measure" else (0, 0)
    try:
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as sockets,  # A socket's path must be short.
            cgroups.limited(job.root, *limits) as memberships,
        ):
            os.environ["LOADER_SERVER_SOCKET_DIR"] = sockets
            os.environ.pop("LOADER_SERVER_CACHE_DIR", None)
            return _in_fresh_process(verb, job, memberships)
    except cgroups.NotAllowed as error:
        return {"skipped": str(error)}


def _in_fresh_process(verb: str, job: Job, memberships: list[Path]) -> dict[str, Any]:
    near, far = Pipe()
    pid = os.fork()
    if not pid:
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for membership in memberships:
                membership.write_text(str(os.getpid()))
            far.send(_attempt(verb, job))
            signal.pause()  # while this process lives, its descendants can be found
        finally:
            os._exit(0)
    far.close()
    allowed = job.seconds + GRACE[verb]
    try:
        return near.recv() if near.poll(allowed) else {"error": f"no result in {allowed:g} s"}
    except EOFError:
        return {"error": "the run's process died"}
    finally:
        _end(pid, memberships)


def _end(pid: int, memberships: list[Path]) -> None:
    """Kill a run's processes and see them go, so that the next run has the machine to itself."""
    family = usage.family([pid])
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and (
        any(map(_runs, family)) or any(membership.read_text() for membership in memberships)
    ):
        time.sleep(0.01)


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _attempt(verb: str, job: Job) -> dict[str, Any]:
    from benchmarks.run import measure

    try:
        if verb == "measure":
            return measure(job)
        if prepare := getattr(LOADERS[job.measurement.loader].load(), "prepare", None):
            prepare(job)
    except EOFError:
        return {"error": "a trainer failed"}
    except Exception as error:
        logging.getLogger(__name__).exception("%s failed", job.measurement.name)
        return {"error": f"{type(error).__name__}: {error}"}
    return {}


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve()
    os._exit(0)  # unloading torch takes a second
