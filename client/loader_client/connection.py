"""Everything of a dataset that cannot be pickled or forked, made on first use in each process."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from loader_client.deliver.collate import samples_of
from loader_client.order import EpochOrder
from loader_client.prefetch import Prefetch
from loader_client.receive.pending import Assemble, PendingBatch
from loader_client.receive.receiver import Receiver
from loader_client.receive.target import Target
from loader_protocol.messages import MAX_BATCH, DatasetInfo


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
            order, receiver, values = EpochOrder(0, 0, np.arange(info.size)), self.receiver(), []
            for start in range(0, info.size, MAX_BATCH):
                batch = PendingBatch(order, order.indices[start : start + MAX_BATCH], samples_of, name)
                receiver.submit(batch, 0.0)
                values += receiver.take(batch)
            self._fields[name] = values
        return self._fields[name]

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()
        self._reset()
