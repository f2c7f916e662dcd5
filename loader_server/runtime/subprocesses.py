"""Runs work in a short-lived child, since the fork server must have no threads when it forks workers.

fsspec and pyarrow both start threads that cannot be stopped.
"""

import os
import pickle
import signal
import traceback
from collections.abc import Callable
from typing import TypeVar

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import current_inputs
from loader_server.runtime.lifetime import depend_on

T = TypeVar("T")

_is_child = False


def run_in_subprocess(work: Callable[[], T], needed: bool = True) -> T:
    """The result of `work()`, or its `ServerError`."""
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
