"""A source that is bound by latency, like a remote store, so that several servers fit on a few cores."""

import time

import numpy as np

IMAGE = np.zeros((3, 224, 224), np.uint8)


class Waiting:
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        time.sleep(0.02)
        return IMAGE, index
