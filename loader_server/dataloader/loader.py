"""The DataLoader, and `install`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.utils import data

from loader_server.dataloader.iterators import InTrainer, InWorkers
from loader_server.dataloader.options import Options
from loader_server.dataloader.totals import Totals
from loader_server.intercept.session import Optimize
from loader_server.runtime import machine

T_co = TypeVar("T_co", covariant=True)

_stock_get_iterator = data.DataLoader._get_iterator


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with its arguments and its batches, on a server of its own.

    `num_workers`, if left out, is the number of cores, or 1 for an IterableDataset, which may not shard itself.
    `cache` is the config's section of that name. `optimize` says what may stand in for the libraries that the
    Dataset calls. Batches arrive on `device`.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        cache: Mapping[str, Any] | None = None,
        optimize: Optimize = "auto",
        device: torch.device | str | int = "cpu",
    ) -> None:
        Options.parse(cache, optimize)
        # Lightning builds a loader again from the attributes that are named as its arguments.
        self.cache, self.optimize, self.device = cache, optimize, torch.device(device)
        self._totals = Totals()
        if num_workers is None:
            num_workers = 1 if isinstance(dataset, data.IterableDataset) else machine.cores()
        since_torch_2_6: dict[str, Any] = {} if in_order else {"in_order": False}
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory,
            drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, **since_torch_2_6,
        )  # fmt: skip

    def stats(self) -> dict[str, float]:
        """Totals since the first batch was asked for."""
        return self._totals.stats()

    def _get_iterator(self) -> Any:
        device = torch.device(self.device)
        if self.num_workers == 0:
            return InTrainer(self, device, self._totals)
        return InWorkers(self, Options.parse(self.cache, self.optimize), device, self._totals)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has workers and totals of its own."""
        return {**vars(self), "_iterator": None, "_totals": Totals()}


def install(*, cache: Mapping[str, Any] | None = None, optimize: Optimize = "auto") -> None:
    """Run every torch DataLoader that has workers on a server, from its next pass on, whoever made it."""
    options = Options.parse(cache, optimize)

    def get_iterator(loader: data.DataLoader[Any]) -> Any:
        if loader.num_workers == 0:
            return _stock_get_iterator(loader)
        return InWorkers(
            loader, options, torch.device("cpu"), vars(loader).setdefault("_loader_server_totals", Totals())
        )

    data.DataLoader._get_iterator = get_iterator  # type: ignore[method-assign, assignment]
