"""Runs tests in one process of their own that has the stand-ins, since `install()` cannot be undone."""

import functools
import importlib
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from loader_protocol.report import CacheReport
from loader_server.intercept import session


def with_stand_ins(test):
    @functools.wraps(test)
    def outside(**arguments):
        _process().submit(_inside, test.__module__, test.__name__, arguments).result()

    return outside


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _inside(module, name, arguments):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    torch.set_num_threads(1)
    test = getattr(importlib.import_module(module), name).__wrapped__
    session.install()
    test(**arguments)


def run(optimize, function, *arguments, seed=0):
    """The result or the type of the error, the state of the generators after it, and what was sped up."""
    random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)
    session.install()
    session.sped_up.clear()
    try:
        with session.activated(optimize, None, CacheReport()):
            result = function(*arguments)
    except Exception as error:
        result = type(error)
    return result, (random.random(), np.random.random(), torch.rand(1).item()), set(session.sped_up)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
