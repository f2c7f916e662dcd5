"""A user's Dataset whose samples fail to order. A file named after an index says how, and how often."""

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
        orders = self.folder / str(index)
        fault, *later = (orders.read_text().split() if orders.exists() else []) or [""]
        if fault and later != ["always"]:
            orders.write_text(" ".join(later))
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(1000)
        elif fault == "linger":  # A fork that Python does not know of keeps the loader's channel open.
            ctypes.CDLL(None).fork()
            time.sleep(1000)
        elif fault == "eio":
            raise OSError(errno.EIO, "Input/output error")
        elif fault == "raise":
            raise ValueError("this sample is cursed")
        elif fault == "exit":
            raise SystemExit(3)
        return index
