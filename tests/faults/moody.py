"""A user's Dataset whose samples fail on demand. A file named after an index says how, and how often."""

import ctypes
import errno
import os
import signal
import time
from pathlib import Path


class Moody:
    def __init__(self, folder):
        self.folder = Path(folder)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        script = self.folder / str(index)
        fault, *later = (script.read_text().split() if script.exists() else []) or [""]
        if fault and later != ["always"]:
            script.write_text(" ".join(later))
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(1000)
        elif fault == "linger":  # A fork that Python does not know of keeps the worker's channel open.
            ctypes.CDLL(None).fork()
            time.sleep(1000)
        elif fault == "eio":
            raise OSError(errno.EIO, "Input/output error")
        elif fault == "raise":
            raise ValueError("this sample is cursed")
        elif fault == "exit":
            raise SystemExit(3)
        return index
