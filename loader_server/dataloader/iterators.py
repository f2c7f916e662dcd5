"""torch's two iterators, with a server behind the one that has workers."""

import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    _utils,
    dataloader,
)

from loader_client.deliver.floats import floats_in
from loader_client.deliver.placement import Placement
from loader_client.errors import LoaderError, LoaderTimeout
from loader_protocol.messages import MAX_INDEX
from loader_server.dataloader.connection import Connection
from loader_server.dataloader.options import Options
from loader_server.dataloader.pickling import loads
from loader_server.dataloader.totals import Totals
from loader_server.dataloader.worker import Answer, Loop, Role, Work, samples_in
from loader_server.runtime.logs import log

_TICK_SECONDS = 0.1
_NOTICE_SECONDS = 120.0
_TRAINING = object()

_passed: set[Hashable] = set()
"""What this process has made passes over. Libraries make a new DataLoader for each, so it is not kept there."""


class _Counted(dataloader._BaseDataLoaderIter):
    _totals: Totals

    def __next__(self) -> Any:
        totals, asked = self._totals, time.monotonic()
        totals.first_asked = totals.first_asked or asked
        try:
            batch = super().__next__()
        finally:
            totals.waited += time.monotonic() - asked
        totals.counts["batches"] += 1
        return batch


class InTrainer(_Counted, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], device: torch.device, totals: Totals) -> None:
        super().__init__(loader)
        self._totals = totals
        self._placement = None if device.type == "cpu" else Placement(device, False, False)

    def _next_index(self) -> Any:
        index = super()._next_index()  # type: ignore[no-untyped-call]
        self._samples = samples_in(index, self._auto_collation)
        return index

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        self._totals.counts["samples"] += self._samples
        return self._placement.move(batch) if self._placement else batch


class InWorkers(_Counted, dataloader._MultiProcessingDataLoaderIter):
    def __init__(
        self, loader: DataLoader[Any], options: Options, device: torch.device, totals: Totals
    ) -> None:
        self._shutdown = True  # Until there is something to shut down.
        loader.check_worker_number_rationality()
        self._totals = totals
        self._delivery = _Delivery(device, loader.pin_memory)
        self._arrived: deque[tuple[Any, Any]] = deque()
        self._taking: _Arriving | None = None
        self._connection = Connection(_describe(loader, options), _forks(loader), totals)
        try:
            super().__init__(_WithContext(loader, _Context(self._connection, loader)))  # type: ignore[no-untyped-call, unused-ignore]
        except BaseException:
            self._shutdown = False
            self._shutdown_workers()
            raise
        finally:
            self._workers = []  # The pool watches the real ones.
            if vars(self).pop("_worker_pids_set", False):
                _utils.signal_handling._remove_worker_pids(id(self))  # type: ignore[attr-defined]

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        # As in torch, the workers first finish what an abandoned pass asked for, and draw its random numbers.
        self._wait_until(lambda: not self._connection.unanswered)
        self._connection.begin_pass()
        self._taking = None
        self._arrived.clear()
        super()._reset(loader, first_iter)

    def _next_data(self) -> Any:
        if self._taking is None:
            if not self._shutdown:
                self._collect(0.0)
            self._taking = super()._next_data()  # type: ignore[no-untyped-call]
        assert self._taking
        try:
            batch = self._taking.result()
        except Exception:
            self._taking = None
            raise
        self._totals.counts["samples"] += self._taking.samples
        self._taking = None  # Not before: after Ctrl-C, the same batch comes next.
        return batch

    def _get_data(self) -> Any:
        self._wait_until(lambda: bool(self._arrived) or not self._connection.unanswered)
        if not self._arrived:
            raise LoaderError("An interrupt has cost this pass a batch. Iterate over the DataLoader anew.")
        return self._arrived.popleft()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        began, noticed = time.monotonic(), False
        while not condition():
            waited = time.monotonic() - began
            if 0 < self._timeout <= waited:
                raise LoaderTimeout(f"DataLoader timed out after {self._timeout} seconds")
            if waited >= _NOTICE_SECONDS and not noticed:
                noticed = True
                log.warning(
                    "A DataLoader has waited %.0f s for a batch. To make that an error, set timeout=.", waited
                )
            self._collect(_TICK_SECONDS)

    def _collect(self, seconds: float) -> None:
        self._connection.receive(seconds, self._arrive)

    def _arrive(self, answer: Answer) -> None:
        if answer.number is None:
            self._arrived.append(loads(answer.pickled, answer.frames))
        else:
            self._arrived.append((answer.number, _Arriving(answer, self._delivery)))

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._shutdown and not is_finalizing():  # By then an exit handler has stopped the server.
            self._shutdown = True
            self._connection.close()
            self._delivery.close()
            self._arrived.clear()


class _Delivery:
    """Makes answers into batches. What takes time on the host is done by a thread, while the trainer computes."""

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self._placement = Placement(device, pin_memory, channels_last=False)
        self._on_host = device.type == "cpu"
        self._pins = pin_memory and torch.cuda.is_available()
        self._thread = ThreadPoolExecutor(1, "loader-server")
        self._pid = os.getpid()

    @property
    def has_thread(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    def begin(self, answer: Answer) -> Future[Any] | None:
        """A copy to a device is left to the trainer's thread, which knows the stream that it belongs on."""
        if self._on_host and (answer.frames or self._pins) and self.has_thread:
            try:
                return self._thread.submit(self._place, answer)
            except RuntimeError:  # The main thread has ended, and this is another or an exit handler.
                return None
        return None

    def make(self, answer: Answer) -> Any:
        if self._on_host and not self._pins:
            return loads(answer.pickled, answer.frames)
        return self._place(answer)

    def close(self) -> None:
        if self.has_thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _place(self, answer: Answer) -> Any:
        with floats_in(self._placement):
            return self._placement.move(loads(answer.pickled, answer.frames))


class _Arriving:
    def __init__(self, answer: Answer, delivery: _Delivery) -> None:
        self.samples = answer.samples
        self._answer, self._delivery, self._future = answer, delivery, delivery.begin(answer)

    def result(self) -> Any:
        if self._future and self._delivery.has_thread:
            return self._future.result()
        return self._delivery.make(self._answer)


class _WithContext:
    """A loader as torch's iterator is to see it."""

    pin_memory = False

    def __init__(self, loader: DataLoader[Any], context: "_Context") -> None:
        self._loader, self.multiprocessing_context = loader, context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Context:
    """Stands in for a multiprocessing context. torch makes the queue of results, and then each worker's."""

    def __init__(self, connection: Connection, loader: DataLoader[Any]) -> None:
        self._connection = connection
        self._workers, self._batched = loader.num_workers, loader.batch_sampler is not None
        self._roles = {id(loader.collate_fn): Role.COLLATE}
        self._queues = 0

    def Queue(self) -> "_Queue":
        queue = _Queue(self._connection, self._queues - 1, self._batched)
        self._roles[id(queue)] = Role.INDICES if self._queues else Role.RESULTS
        self._queues += 1
        return queue

    def Event(self) -> "_Event":
        event = _Event()
        self._roles[id(event)] = Role.DONE
        return event

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "_Process":
        loops = self._connection.work.loops
        loops.append(Loop(target, tuple(self._roles.get(id(each), each) for each in args)))
        return _Process(self._connection.open if len(loops) == self._workers else lambda: None)


class _Queue:
    def __init__(self, connection: Connection, worker: int, batched: bool) -> None:
        self._connection, self._worker, self._batched = connection, worker, batched

    def put(self, message: Any) -> None:
        if isinstance(message, tuple):
            self._connection.send(self._worker, message, samples_in(message[1], self._batched))
        elif message is not None:  # None would end the worker, which is left to the server's end.
            self._connection.send(self._worker, message, 0)

    def cancel_join_thread(self) -> None:
        pass


class _Event:
    def is_set(self) -> bool:
        return False


class _Process:
    def __init__(self, start: Callable[[], None]) -> None:
        self.start, self.pid = start, os.getpid()


def _describe(loader: DataLoader[Any], options: Options) -> Work:
    dataset, iterable = loader.dataset, loader._dataset_kind == dataloader._DatasetKind.Iterable
    try:  # It is only for reports, and an IterableDataset may have to read everything to tell.
        size = 0 if iterable else len(dataset)  # type: ignore[arg-type]
    except Exception:
        size = 0
    name, batched = type(dataset).__name__, loader.batch_sampler is not None
    recurs = _will_recur(loader, (name, size))
    return Work(name, size or MAX_INDEX - 1, iterable, batched, loader.collate_fn, options, [], {}, recurs)


def _will_recur(loader: DataLoader[Any], dataset: Hashable) -> bool:
    """All but a first unshuffled pass in a program that has not trained, which is inference."""
    batches = loader.batch_sampler
    sampler = (
        batches.sampler if type(batches) is BatchSampler else loader.sampler if batches is None else None
    )
    in_order = type(sampler) is SequentialSampler or (
        type(sampler) is DistributedSampler and not sampler.shuffle
    )
    recurs = not in_order or loader.persistent_workers or not _passed.isdisjoint([dataset, _TRAINING])
    _passed.add(dataset if in_order else _TRAINING)
    return recurs


def _forks(loader: DataLoader[Any]) -> bool:
    chosen = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return bool((chosen or multiprocessing.get_all_start_methods()[0]) == "fork")
