"""Stand-ins for a DataLoader's `dataset` and `sampler`, so that loops written for one keep working."""

from collections.abc import Callable
from typing import Any


class DatasetView:
    """Its length is in samples, where the loader's is in batches."""

    _loader: Any
    _length: Callable[[], int]

    def __init__(self, loader: Any, length: Callable[[], int]) -> None:
        vars(self).update(_loader=loader, _length=length)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"Setting loader.dataset.{name} would have no effect, since the samples are made in the server. "
            "Change the config, or add a second dataset to it."
        )

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        if name in ("classes", "class_to_idx", "targets", "paths"):
            return getattr(self._loader, name)
        raise AttributeError(f"The samples live in the server, so loader.dataset has no {name!r}.")


class SamplerView:
    set_epoch: Callable[[int], None]
    _length: Callable[[], int]

    def __init__(self, set_epoch: Callable[[int], None], length: Callable[[], int]) -> None:
        vars(self).update(set_epoch=set_epoch, _length=length)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"Setting loader.sampler.{name} would have no effect. Call set_epoch, or change the object that you "
            "passed as sampler=."
        )

    def __len__(self) -> int:
        return self._length()
