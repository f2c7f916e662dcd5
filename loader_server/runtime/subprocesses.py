"""Child processes that end with their parent."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import current_inputs

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_is_child = False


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
