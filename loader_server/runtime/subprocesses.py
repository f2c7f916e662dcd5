"""Forking safely: children that end with their parent, and what must be settled before a fork."""

import contextlib
import ctypes
import faulthandler
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import traceback
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import current_inputs

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_CHECK_SECONDS = 20
_WAIT_STEP_SECONDS = 0.001
_is_child = False
_QUERY = """
import json, urllib.request as request, _scproxy
print(json.dumps([request.getproxies(), _scproxy._get_proxy_settings().get("exceptions", [])]))
"""


class Process(Protocol):
    """What `subprocess.Popen` and `ForkedProcess` share."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def send_signal(self, sig: int) -> None: ...


class ForkedProcess:
    """A child that calls `run` and then ends, with none of its parent's clean-up."""

    def __init__(self, run: Callable[[], object]) -> None:
        self._status: int | None = None
        flush_output()
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                run()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                flush_output()
                os._exit(status)

    def poll(self) -> int | None:
        if self._status is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, or waits for every child itself.
                ended, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if ended else None
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(_WAIT_STEP_SECONDS)
        return status

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, sig)


def catch_stop_signals() -> list[int]:
    """The list that SIGINT and SIGTERM are added to from here on."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: caught.append(number))
    return caught


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):  # None, closed or broken.
            stream.flush()


def depend_on(parent: int, oom_score: int) -> None:
    """Die with the parent. Elsewhere than on Linux, a child ends when it next finds its channel closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Losing a worker costs a moment, the fork server a rebuild, and a trainer its run.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(str(oom_score))
    if os.getppid() != parent:
        os._exit(1)


def run_in_subprocess(work: Callable[[], T], needed: bool = True) -> T:
    """The result of `work()`, or its `ServerError`.

    The fork server must have no threads, and fsspec and pyarrow both start some that cannot be stopped.
    """
    if _is_child or not needed:
        return work()
    parent, (reading, writing) = os.getpid(), os.pipe()
    if (child := os.fork()) == 0:
        os.close(reading)
        _answer(work, parent, writing)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            outcome: T | ServerError = pickle.load(pipe)
            current_inputs().update(pickle.load(pipe))
    except (EOFError, pickle.UnpicklingError):
        raise ServerError("the process that built its index died. It may have run out of memory.") from None
    finally:
        os.kill(child, signal.SIGKILL)  # After an interrupt it is still at work.
        os.waitpid(child, 0)
    if isinstance(outcome, ServerError):
        raise outcome
    return outcome


def _answer(work: Callable[[], object], parent: int, descriptor: int) -> None:
    global _is_child
    try:
        _is_child = True
        depend_on(parent, oom_score=1000)
        try:
            outcome = work()
        except ServerError as error:
            outcome = error
        except Exception:
            outcome = ServerError(f"building its index failed.\n{traceback.format_exc().rstrip()}")
        with os.fdopen(descriptor, "wb") as pipe:
            pickle.dump(outcome, pipe, protocol=5)
            pickle.dump(current_inputs(), pipe, protocol=5)
    finally:
        os._exit(0)


def passes_in_subprocess(check: Callable[[], bool]) -> bool:
    """Whether `check()` is true. If it crashes or hangs, it does so quietly and is false."""
    reading, writing = os.pipe()  # A program that ignores SIGCHLD gets no exit status.
    with open(reading, "rb", buffering=0) as pipe:
        with open(writing, "wb", buffering=0) as answer, contextlib.suppress(OSError):
            if (child := os.fork()) == 0:
                try:
                    faulthandler.disable()
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(_CHECK_SECONDS)
                    answer.write(bytes([check()]))
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        return pipe.read(1) == b"\1"


def export_system_proxies() -> None:
    """Call it before forking. urllib, and so botocore and requests, ask macOS only if no variable is set."""
    if sys.platform == "darwin" and not urllib.request.getproxies_environment():
        # A new interpreter asks: the system's libraries would leave this process unsafe to fork.
        answer = subprocess.run([sys.executable, "-I", "-c", _QUERY], capture_output=True, check=False)
        proxies, exceptions = json.loads(answer.stdout or "[{}, []]")
        os.environ.update({f"{scheme}_proxy": proxy for scheme, proxy in proxies.items()})
        hosts = [host.lstrip("*") for host in exceptions if host]
        os.environ["no_proxy"] = ",".join(["localhost", "127.0.0.1", *hosts])
