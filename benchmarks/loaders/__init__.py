"""The loaders under test. Each is one module here and one line in `LOADERS`.

A module has `VERSION` and `epochs(job, seed, address)`, an endless series of passes over batches
that start with their images. It may have `prepare(job)`, which converts the data ahead of time.
"""

import importlib
import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

Epochs = Iterator[Iterable[Any]]


@dataclass(frozen=True)
class Loader:
    title: str
    module: str
    package: str  # what must be installed
    peer: bool = False  # runs in the peers' own Python
    data: str | None = None  # the data set that it needs in place of a folder
    converts: str = ""  # the name of its own form of the data, if it reads only that
    caveat: str = ""  # where its work differs from ours

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")

    def installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.package) is not None
        except ModuleNotFoundError:
            return False


_VIEW = "hands out an NCHW view of NHWC pixels"
_FFCV = f"resizes with OpenCV's area filter, its only one; {_VIEW}, in buffers that it reuses"
_ffcv = partial(Loader, module="ffcv", package="ffcv", peer=True)

LOADERS = {
    "ours": Loader("loader-server", "ours", "loader_server"),
    "dropin": Loader("loader_server.DataLoader", "dropin", "loader_server"),
    "stock": Loader("stock DataLoader", "dataloader", "torchvision"),
    "tuned": Loader("tuned DataLoader", "dataloader", "torchvision"),
    "decoded": Loader("DataLoader over decoded tensors", "dataloader", "torchvision"),
    "timm": Loader("timm's create_loader", "timm", "timm"),
    "timm-prefetcher": Loader("timm's create_loader with its prefetcher", "timm", "timm"),
    "webdataset": Loader(
        "WebDataset",
        "webdataset",
        "webdataset",
        data="captions",
        caveat="shuffles shards, then a buffer of 1,000",
    ),
    "dali": Loader("DALI on the CPU", "dali", "nvidia.dali", peer=True, caveat=f"in uint8, {_VIEW}"),
    "turboloader": Loader(
        "turboloader",
        "turboloader",
        "turboloader",
        peer=True,
        data="tar",
        caveat="gives only float32 from JPEGs, so that figure stands in for uint8; "
        "reads a tar file, yields no labels, and reuses its buffers",
    ),
    "spdl": Loader("SPDL", "spdl", "spdl.pipeline", peer=True),
    "ffcv-jpeg": _ffcv("FFCV, JPEG", converts="ffcv-jpeg", caveat=f"re-encodes at quality 90; {_FFCV}"),
    "ffcv-raw": _ffcv("FFCV, raw", converts="ffcv-raw", caveat=f"decodes ahead of time; {_FFCV}"),
    "ffcv-quasi": _ffcv(
        "FFCV, raw, quasi-random",
        converts="ffcv-raw",
        caveat="its setting for data beyond memory, which shuffles only among the pages that it holds",
    ),
}
