"""Ties a child of the server to its parent's life, and makes it the first choice when memory runs out."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def depend_on(parent: int, oom_score: int) -> None:
    """Elsewhere than on Linux, a child ends when it next finds its channel closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Losing a worker costs a moment, the fork server a rebuild, and a trainer its run.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(str(oom_score))
    if os.getppid() != parent:
        os._exit(1)
