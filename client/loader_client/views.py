"""Stand-ins for a DataLoader's `dataset` and samplers, so that loops written for one keep working."""

import operator
from collections.abc import Callable
from typing import Any, Self


class DatasetView:
    """Its length is in samples, where the loader's is in batches."""

    _loader: Any
    _length: Callable[[], int]
    _sample: Callable[[int], Any]

    def __init__(self, loader: Any, length: Callable[[], int], sample: Callable[[int], Any]) -> None:
        vars(self).update(_loader=loader, _length=length, _sample=sample)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"Setting loader.dataset.{name} would have no effect, since the samples are made in the server. "
            "Change the config, or add a second dataset to it."
        )

    def __len__(self) -> int:
        return self._length()

    def __getitem__(self, index: int) -> Any:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"There is no sample {index:,} among {length:,}.")
        return self._sample(index % length)

    def __getattr__(self, name: str) -> Any:
        if name in ("classes", "class_to_idx", "targets", "paths", "sizes"):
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

    @property
    def sampler(self) -> Self:
        """For `loader.batch_sampler.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        return self._length()
