"""Stand-ins for a DataLoader's `dataset` and `sampler`, so that loops written for one keep working."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class DatasetView:
    """Its length is in samples, where the loader's is in batches."""

    def __init__(self, loader: Any, length: Callable[[], int]) -> None:
        self._loader = loader
        self._length = length

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        if name in ("classes", "class_to_idx", "targets", "paths"):
            return getattr(self._loader, name)
        raise AttributeError(f"The samples live in the server, so loader.dataset has no {name!r}.")


@dataclass
class SamplerView:
    set_epoch: Callable[[int], None]
    _length: Callable[[], int]

    def __len__(self) -> int:
        return self._length()
