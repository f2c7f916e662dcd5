"""A DataLoader's worker: torch's own loop, with the pool's channel and slabs in place of its queues."""

import contextlib
import ctypes
import enum
import faulthandler
import math
import mmap
import multiprocessing
import os
import pickle
import random
import struct
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker

from loader_protocol.report import CacheReport
from loader_protocol.samples import Plain, Run
from loader_server.cache.pixels import PixelCache
from loader_server.dataloader.options import Options
from loader_server.dataloader.pickling import FRAME_BYTES, PADDING, dumps, loads
from loader_server.intercept import floats, session
from loader_server.pipeline.results import Failure, PackedRun
from loader_server.runtime.shared_memory import populate
from loader_server.runtime.subprocesses import flush_output
from loader_server.workers.channel import Channel
from loader_server.workers.launcher import MMAP_THRESHOLD, TRIM_THRESHOLD
from loader_server.workers.messages import Done, Task
from loader_server.workers.profiler import profiling

HEADER = struct.Struct("<IQ")
"""Before a message's pickle: the worker's number, and how many messages of this pass it was sent before."""
_ALIGNMENT = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Role(enum.Enum):
    """Marks an argument of torch's loop that the worker supplies."""

    INDICES = enum.auto()
    RESULTS = enum.auto()
    DONE = enum.auto()
    COLLATE = enum.auto()


class Loop(NamedTuple):
    """What torch would have run in a process."""

    target: Callable[..., None]
    arguments: tuple[Any, ...]


class Work(NamedTuple):
    name: str
    size: int
    iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    options: Options
    loops: list[Loop]
    states: dict[int, bytes]
    """Each worker's generators, as its last answer left them."""
    will_recur: bool = True
    """Whether the images are likely to be wanted again, and so are worth keeping in memory."""


class Answer(NamedTuple):
    number: int | None
    """If set, the pickle is the batch of this number. Else it is another message of torch's loop, or empty."""
    pickled: bytes | memoryview
    frames: list[memoryview]
    state: bytes = b""
    samples: int = 0
    exhausted: bool = False
    hits: int = 0
    misses: int = 0

    @classmethod
    def of(cls, run: Run) -> Self:
        values: list[Any] = run.values[0]
        number, pickled, *rest = values
        if pickled is None:
            return cls(number, run.arrays[-1][PADDING:], run.arrays[:-1], *rest)
        return cls(number, pickled, run.arrays, *rest)


def prepare_process() -> None:
    """What the environment settles for a fork server that is a new program. Workers inherit it."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # With 1, it would wait for threads that the fork has left behind.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD)


def serve(
    channel: Channel,
    load: Callable[[], Work],
    arena: memoryview,
    cache: PixelCache | None,
    stopping: mmap.mmap,
) -> None:
    """`stopping` is a byte that the server sets when no more batches are wanted."""
    tasks: deque[Task] = deque()
    with contextlib.suppress(EOFError):
        while not tasks:
            tasks += channel.receive()
        number, _ = HEADER.unpack_from(tasks[0].argument)
        # As in torch, multiprocessing then mends the managers, queues and locks that the Dataset holds.
        process: Any = multiprocessing.Process(
            target=lambda: _Worker(number, channel, tasks, arena, stopping).run(load, cache),
            name=f"DataLoaderWorker-{number}",
        )
        process._identity = (*process._identity[:-1], number + 1)
        process._bootstrap()


class _Worker:
    """To torch's loop it is both queues, and the event that tells of the end."""

    def __init__(
        self, number: int, channel: Channel, tasks: deque[Task], arena: memoryview, stopping: mmap.mmap
    ) -> None:
        self._number, self._channel, self._tasks = number, channel, tasks
        self._arena, self._stopping = arena, stopping
        self._task: Task | None = None
        self._slab = _Slab(arena[:0])
        self._counts = CacheReport()
        self._cache: PixelCache | None = None
        self._profiling = contextlib.ExitStack()
        self._next_step = 0
        self._samples = 0
        self._restored = self._ended = self._stacks_in_slab = False

    def run(self, load: Callable[[], Work], cache: PixelCache | None) -> None:
        try:
            self._work = work = load()
        except Exception:
            while task := self._next_task():
                self._fail(task, f"it cannot be unpickled in its worker.\n{traceback.format_exc()}")
            return
        torch_worker.ExceptionWrapper = _Raised  # type: ignore[attr-defined]
        torch.UntypedStorage._new_shared = self._new_storage  # type: ignore[method-assign]
        floats.new_levels = self._new_levels
        if work.options.optimize != "none":
            session.install()
        if cache:
            self._cache, cache.fills_memory = cache, work.will_recur
        target, arguments = work.loops[self._number]
        given = {Role.COLLATE: self._collate}
        with session.activated(work.options.optimize, cache, self._counts):
            target(*(given.get(each, self) if isinstance(each, Role) else each for each in arguments))
        if cache and cache.disk:
            cache.disk.writer.flush()

    def get(self, timeout: float) -> Any:
        if self._task:  # Once its IterableDataset is exhausted, torch's loop answers nothing.
            self._answer(None, b"")
        while task := self._next_task():
            self._task, self._slab, self._samples = task, _Slab(self._arena[task.slab]), 0
            self._began, self._cpu = time.monotonic(), time.process_time()
            if not self._restored:
                self._restored = True
                faulthandler.disable()  # torch's loop has set handlers that do not say where a crash was.
                faulthandler.enable(file=2)
                _restore_generators(task.state or self._work.states.get(self._number, b""))
            message = loads(memoryview(task.argument)[HEADER.size :])
            if obstacle := self._obstacle(task, message):
                self._fail(task, obstacle)
                continue
            if isinstance(message, tuple):
                self._samples = samples_in(message[1], self._work.batched)
            self._profile = self._profiling.enter_context(profiling(task.traced))
            return message
        return None

    def put(self, message: tuple[Any, Any]) -> None:
        number, data = message
        exhausted = isinstance(data, torch_worker._IterableDatasetStopIteration)
        is_batch = isinstance(number, int) and not exhausted and not isinstance(data, ExceptionWrapper)
        try:
            pickled = dumps(data if is_batch else message, self._slab.keep_in)
        except Exception:
            self._slab.frames.clear()
            self._answer(
                None,
                dumps(
                    (number, _Raised(where=f"in DataLoader worker process {self._number}, pickling a batch"))
                ),
            )
        else:
            self._answer(number if is_batch else None, pickled, exhausted)

    def is_set(self) -> bool:
        return self._ended

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _next_task(self) -> Task | None:
        with contextlib.suppress(EOFError):
            while not self._tasks:
                self._tasks += self._channel.receive()
        self._ended = not self._tasks or bool(self._stopping[0])
        return None if self._ended else self._tasks.popleft()

    def _obstacle(self, task: Task, message: object) -> str:
        _, step = HEADER.unpack_from(task.argument)
        if self._work.iterable and step not in (0, self._next_step):
            return (
                f"worker {self._number} was lost, and with it its place in the IterableDataset, so this pass "
                "cannot be finished. The system may have run out of memory. A new pass starts afresh."
            )
        if task.verdict:
            indices = message[1] if isinstance(message, tuple) else None
            return f"the batch of {indices!r:.200} {task.verdict}"
        self._next_step = step + 1
        return ""

    def _fail(self, task: Task, reason: str) -> None:
        self._task = None
        self._channel.send(Done([Failure(f"{task.dataset}: {reason}", replaceable=False)]))

    def _collate(self, samples: Any) -> Any:
        work = self._work
        if work.iterable and work.batched:
            self._samples = len(samples)
        # Any other function might keep what it has stacked for longer than the slab is lent.
        self._stacks_in_slab = work.collate_fn is default_collate
        try:
            return work.collate_fn(samples)
        finally:
            self._stacks_in_slab = False

    def _new_storage(self, size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        """`default_collate` asks for shared memory to stack into, which would be in /dev/shm."""
        if torch.device(device).type == "cpu" and (room := self._room_to_stack(size)) is not None:
            return torch.from_numpy(room).untyped_storage()
        return torch.UntypedStorage(size, device=device)  # type: ignore[no-untyped-call]

    def _new_levels(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        room = self._room_to_stack(math.prod(shape))
        return np.empty(shape, np.uint8) if room is None else room.reshape(shape)

    def _room_to_stack(self, size: int) -> NDArray[np.uint8] | None:
        return self._slab.allocate(size) if self._stacks_in_slab and size >= FRAME_BYTES else None

    def _answer(self, number: int | None, pickled: bytes, exhausted: bool = False) -> None:
        self._profiling.close()
        if self._cache:
            self._cache.finish_chunk(self._counts)
        profile = self._profile if self._profile.sped_up or self._profile.seconds else None
        slab, counts, state = self._slab, self._counts, _save_generators()
        in_header = slab.keep_in(pickle.PickleBuffer(pickled))
        values: list[Plain] = [
            number,
            pickled if in_header else None,
            state,
            self._samples,
            exhausted,
            counts.hits,
            counts.misses,
        ]
        done = Done(
            [PackedRun(1, b"", slab.frames, [values])],
            slab.used,
            slab.size + len(state),
            time.monotonic() - self._began,
            time.process_time() - self._cpu,
            counts.hits,
            counts.misses,
            counts.disk_hits,
            counts.disk_read,
            profile=profile,
            state=state,
        )
        counts.hits = counts.misses = counts.disk_hits = counts.disk_read = 0
        self._task = None
        flush_output()
        self._channel.send(done)


class _Slab:
    """Where a batch's large buffers go. One that does not fit goes through the channel."""

    def __init__(self, memory: memoryview) -> None:
        self.frames: list[slice | bytearray] = []
        self.used = self.size = 0
        self._memory = memory
        self._starts: dict[int, int] = {}
        """By the address of what was allocated here."""

    def allocate(self, size: int) -> NDArray[np.uint8] | None:
        self.size += size + PADDING + _ALIGNMENT
        start = self.used + PADDING + -(self.used + PADDING) % _ALIGNMENT
        if start + size > len(self._memory):
            return None
        room = np.frombuffer(self._memory, np.uint8, size, start)
        populate(room)
        self._starts[room.ctypes.data], self.used = start, start + size
        return room

    def keep_in(self, buffer: pickle.PickleBuffer) -> bool:
        if (size := memoryview(buffer).nbytes) < FRAME_BYTES:
            return True
        data = np.frombuffer(buffer.raw(), np.uint8)
        if data.ctypes.data not in self._starts and (room := self.allocate(size)) is not None:
            room[:], data = data, room
        if start := self._starts.get(data.ctypes.data):
            self.frames.append(slice(start - PADDING, start + size))
        else:
            self.frames.append(bytearray(PADDING) + buffer.raw())
        return False


class _Raised(ExceptionWrapper):
    """torch raises a RuntimeError in place of an exception that cannot be made from one message."""

    def __init__(self, exc_info: Any = None, where: str = "in background") -> None:
        super().__init__(exc_info, where)  # type: ignore[no-untyped-call]
        error: Any = (exc_info or sys.exc_info())[1]
        self._parts = dumps(((), (self.exc_msg,), {}))
        with contextlib.suppress(Exception):
            self._parts = dumps((error.__reduce__()[1], error.args, vars(error)))

    def reraise(self) -> None:
        try:
            super().reraise()  # type: ignore[no-untyped-call]
        except Exception as error:
            if type(error) is self.exc_type:
                raise
        raise self._rebuild()

    def _rebuild(self) -> BaseException:
        arguments, args, attributes = loads(self._parts)
        error: BaseException = self.exc_type.__new__(self.exc_type)
        with contextlib.suppress(Exception):  # Built-in ones keep more than their attributes show.
            error.__init__(*arguments)  # type: ignore[misc]
        error.args = args
        vars(error).update(attributes)
        error.add_note(f"Caught {self.where}.\nOriginal {self.exc_msg}")
        return error


def samples_in(index: Any, batched: bool) -> int:
    return len(index) if batched and hasattr(index, "__len__") else 1


def _save_generators() -> bytes:
    of_torch = torch.get_rng_state().numpy().tobytes()
    of_numpy: Any = np.random.get_state(legacy=False)
    return pickle.dumps((random.getstate(), of_numpy, of_torch), protocol=5)


def _restore_generators(state: bytes) -> None:
    if state:
        of_random, of_numpy, of_torch = pickle.loads(state)
        random.setstate(of_random)
        np.random.set_state(of_numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
