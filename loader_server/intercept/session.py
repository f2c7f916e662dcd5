"""Puts the stand-ins in place, and tells them what they may do while the user's code runs."""

import functools
import importlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, Literal

from loader_protocol.report import CacheReport
from loader_server.cache.pixels import PixelCache

Optimize = Literal["auto", "exact", "none"]

_STAND_INS: dict[str, str] = {
    "floats": "torch",
    "conversions": "torchvision",
    "pillow_kernels": "PIL.Image",
    "torchvision_kernels": "torchvision",
    "albumentations": "albumentations.pytorch",
    "pillow_methods": "PIL.Image",
    "opencv": "cv2",
    "torchvision_io": "torchvision.io.image",
    "torchvision_geometry": "torchvision",
}
"""Each module of this package that has an `install()`, and the library that it needs."""


@dataclass(slots=True)
class _Settings:
    optimize: Optimize = "none"
    cache: PixelCache | None = None
    counts: CacheReport = field(default_factory=CacheReport)


current = _Settings()
"""Outside `activated`, `optimize` is "none", and stand-ins pass calls through."""
sped_up: Counter[str] = Counter()
"""Calls that took a faster way in this process, under the name that the user knows them by."""


def install() -> None:
    """Stand in for the libraries, now or once imported. It cannot be undone, so never call it in a trainer."""
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
    for module, library in _STAND_INS.items():
        if library in sys.modules:
            _install(module)


def preload() -> None:
    """Import what `install` will, and change nothing. A trainer calls it, so that no pass pays for the imports."""
    for module, library in _STAND_INS.items():
        if library in sys.modules:
            importlib.import_module(f"{__package__}.{module}")


@functools.cache
def _install(module: str) -> None:
    importlib.import_module(f"{__package__}.{module}").install()


class _ImportWatcher:
    """Adds the stand-ins after a library's first import, which may be in `__getitem__`."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if path or all(name != library.partition(".")[0] for library in _STAND_INS.values()):
            return None
        others = (
            finder
            for finder in sys.meta_path
            if finder is not _ImportWatcher and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _InstallingLoader(spec.loader.name, spec.loader.path)
        return spec


class _InstallingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for stand_in, library in _STAND_INS.items():
            if library.partition(".")[0] == self.name and library in sys.modules:
                _install(stand_in)


class activated:
    """The context in which the user's code runs. A class, since a generator would cost more for each sample."""

    __slots__ = ("_inside", "_outside")

    def __init__(self, optimize: Optimize, cache: PixelCache | None, counts: CacheReport) -> None:
        self._inside = optimize, cache, counts

    def __enter__(self) -> None:
        self._outside = current.optimize, current.cache, current.counts
        current.optimize, current.cache, current.counts = self._inside

    def __exit__(self, *error: object) -> None:
        current.optimize, current.cache, current.counts = self._outside
