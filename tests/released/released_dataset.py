"""The `python` source of data.yaml."""

import random

import numpy as np


class Ramps:
    def __init__(self, size):
        self.classes = ["even", "odd"]
        self.targets = [index % 2 for index in range(size)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        start = int(200 * random.random())  # Python promises that random() repeats in every version.
        return np.arange(start, start + 12, dtype=np.uint8).reshape(3, 2, 2), self.targets[index]
