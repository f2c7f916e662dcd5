"""Starting and stopping a trainer's children, whatever threads, handlers and garbage the trainer has."""

import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable

from loader_server.runtime.subprocesses import ForkedProcess, Process

_FOR_THE_TRAINER = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Job schedulers send these to every process. If the trainer handles one, it means to go on."""
_RESET = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)


def fork_detached(run: Callable[[], None]) -> Process:
    """The child is out of reach of Ctrl-C, and runs no signal handler or finalizer of the trainer's."""

    def detach() -> None:
        gc.freeze()
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # This discards one that came during the fork.
        for number in _RESET:
            signal.signal(number, signal.SIG_DFL)
        for number in _FOR_THE_TRAINER:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask - set(_RESET))
        run()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*_RESET, *_FOR_THE_TRAINER))
    try:
        return ForkedProcess(detach)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def program(module: str, function: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a new interpreter that calls a function with these plain values."""
    code = f"from {module} import {function}; {function}(*{arguments!r})"
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    settings = {"PYTHONPATH": path, "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}
    return [sys.executable, "-P", "-c", code], {**os.environ, **settings}


def spawn_detached(call: tuple[list[str], dict[str, str]], descriptors: list[int]) -> Process:
    command, environment = call
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True, env=environment
    )


def stop(process: Process, seconds: float) -> None:
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGKILL)
        process.wait()
