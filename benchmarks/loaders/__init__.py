"""The loaders under test. Each is one module here and one line in `LOADERS`.

A module has `VERSION` and `epochs(job, seed, address)`, an endless series of passes over batches
that start with their images. It may have `prepare(job)`, which converts the data ahead of time.
"""

import importlib
import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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

LOADERS = {
    "ours": Loader("loader-server", "ours", "loader_server"),
    "stock": Loader("stock DataLoader", "dataloader", "torchvision"),
    "tuned": Loader("tuned DataLoader", "dataloader", "torchvision"),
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
    "ffcv-jpeg": Loader("FFCV, JPEG", "ffcv", "ffcv", peer=True, caveat=f"re-encodes at quality 90; {_FFCV}"),
    "ffcv-raw": Loader("FFCV, raw", "ffcv", "ffcv", peer=True, caveat=f"decodes ahead of time; {_FFCV}"),
}
