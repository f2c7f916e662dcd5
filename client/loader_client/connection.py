"""Everything of a dataset that cannot be pickled or forked, made on first use in each process."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from loader_client.deliver.collate import samples_of
from loader_client.errors import LoaderError
from loader_client.order import EpochOrder
from loader_client.prefetch import Prefetch
from loader_client.receive.pending import Assemble, PendingBatch
from loader_client.receive.receiver import Receiver
from loader_client.receive.target import Target
from loader_protocol.messages import DatasetInfo, Params
from loader_protocol.text import suggest

_FIELD_BLOCK = 8192
"""Few enough that slow storage gives their sizes within `timeout`."""


class Connection:
    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self._timeout = timeout
        self._reset()

    def _reset(self) -> None:
        self.speculative: Prefetch | None = None
        """The start of the next epoch, prefetched before it is known to be wanted."""
        self.assemble: Assemble | None = None
        self._receiver: Receiver | None = None
        self._finalizer: Callable[[], object] | None = None
        self._fields: dict[str, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.target, self._timeout)

    def receiver(self) -> Receiver:
        if self._receiver is None or not self._receiver.usable:
            self.close()
            self._receiver = Receiver(self.target, self._timeout)
            self._finalizer = weakref.finalize(self, self._receiver.close)
        return self._receiver

    def info(self) -> DatasetInfo:
        return self.target.info or self.receiver().info()

    def field(self, name: str) -> list[Any]:
        """One value for each sample of the dataset, fetched once."""
        if name not in self._fields:
            info = self.info()
            if name not in info.fields:
                raise AttributeError(f"The dataset {info.name!r} has no {name}.")
            order, values = EpochOrder(0, 0, np.arange(info.size)), []
            for start in range(0, info.size, _FIELD_BLOCK):
                values += self._ask(
                    PendingBatch(order, order.indices[start : start + _FIELD_BLOCK], samples_of, name)
                )
            self._fields[name] = values
        return self._fields[name]

    def sample(self, seed: int, epoch: int, position: int, index: int, params: Params) -> Any:
        order = EpochOrder(seed, epoch, np.array([index]))
        order.checksum = 0  # Or a user's Dataset would get fresh workers for each index.
        return self._ask(
            PendingBatch(order, np.array([position]), samples_of, params=params, replaceable=False)
        )[0]

    def try_params(self, params: Params) -> None:
        """Raises what a batch with these would raise."""
        info = self.info()
        if unknown := params.keys() - info.params.keys():
            hint = (
                suggest(min(unknown), info.params) if info.params else "Add it under the dataset's `params`."
            )
            raise LoaderError(f"{info.name}: the config declares no parameter {min(unknown)!r}. {hint}")
        if params:
            first = np.zeros(1, np.int64)
            self._ask(PendingBatch(EpochOrder(0, 0, first), first, samples_of, "params", params=params))

    def _ask(self, batch: PendingBatch) -> Any:
        receiver = self.receiver()
        receiver.submit(batch, 0.0)
        return receiver.take(batch)

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()
        self._reset()
