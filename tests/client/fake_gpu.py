"""A stand-in for CUDA's streams, events and pinned memory, which runs on the CPU and raises at each hazard.

A tensor "on a device" is a CPU tensor whose storage is on record, with the stream that filled it. The rules are
those of torch's CUDA notes. It shows that the code follows them, and nothing about a real GPU.
"""

import contextlib
import threading
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
READS_NO_DATA = {"__get__", "dim", "size", "numel", "stride", "is_contiguous", "untyped_storage", "__len__"}


class Hazard(AssertionError):
    pass


class Stream:
    def __init__(self, device=None):
        self.done = {self: 0}  # For each stream, how much of its work comes before this one's next.

    def record_event(self):
        return dict(self.done)

    def wait_event(self, event):
        for stream, count in event.items():
            self.done[stream] = max(count, self.done.get(stream, 0))


@dataclass
class Block:
    storage: object  # Held, so that no other storage gets its address.
    device: torch.device
    stream: Stream
    count: int
    recorded: set = field(default_factory=set)


class FakeGpu(TorchFunctionMode):
    """Two GPUs, of which the trainer uses the second. Each thread enters the mode for itself."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.uploads = []  # The thread of each, and whether it was non_blocking.
        self._blocks, self._pinned, self._default = {}, {}, Stream()
        self._local = threading.local()
        self._local.device = torch.device("cuda", 1)
        for name, fake in {
            "is_available": lambda: True,
            "current_device": lambda: getattr(self._local, "device", torch.device("cuda", 0)).index,
            "current_stream": lambda device=None: getattr(self._local, "stream", self._default),
            "device": lambda device: self._using("device", device),
            "stream": lambda stream: self._using("stream", stream),
            "Stream": Stream,
            "_sleep": lambda cycles: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(
            torch.Tensor,
            "record_stream",
            lambda tensor, stream: self._blocks[_key(tensor)].recorded.add(stream),
        )

    @contextlib.contextmanager
    def _using(self, name, value):
        before = dict(vars(self._local))
        setattr(self._local, name, value)
        try:
            yield
        finally:
            vars(self._local).clear()
            vars(self._local).update(before)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        blocks = [self._blocks.get(_key(tensor)) for tensor in tensors]
        if func == torch.Tensor.device.__get__:
            return blocks[0].device if blocks[0] else CPU
        if name in READS_NO_DATA:
            return func(*args, **kwargs)
        if name == "is_pinned":
            return _key(args[0]) in self._pinned
        if name == "pin_memory":
            return args[0] if _key(args[0]) in self._pinned else self._pin(_plain_copy(args[0]))
        if kwargs.pop("pin_memory", False):
            return self._pin(func(*args, **kwargs))
        for block in filter(None, blocks):
            self._check(block)
        if name == "cpu" and blocks[0]:
            return _plain_copy(args[0])
        if name == "to" and isinstance(target := kwargs.get("device") or args[1], torch.device):
            if blocks[0] and target == blocks[0].device:
                return args[0]
            if target != CPU:
                return self._upload(*args, **kwargs)
        if not any(blocks):
            return func(*args, **kwargs)
        if not all(blocks) or name == "numpy":
            raise Hazard(f"{name} mixes the host and the device")
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and _key(tensor) not in self._blocks:
                self._allocate(tensor, blocks[0].device)
        return result

    def _pin(self, tensor):
        if torch.cuda.current_device() != 1:
            raise Hazard("pinned memory starts a context on a GPU that the trainer does not use")
        self._pinned[_key(tensor)] = tensor
        return tensor

    def _upload(self, tensor, device, non_blocking=False):
        if device.type != "cuda" and non_blocking:
            raise Hazard(f"a non_blocking copy to {device} may read freed memory")
        if device.type == "cuda" and _key(tensor) not in self._pinned:
            raise Hazard("a pageable copy may synchronise the stream")
        self.uploads.append((threading.current_thread(), non_blocking))
        return self._allocate(_plain_copy(tensor), device)

    def _allocate(self, tensor, device):
        stream = torch.cuda.current_stream()
        stream.done[stream] += 1
        self._blocks[_key(tensor)] = Block(tensor, device, stream, stream.done[stream])
        return tensor

    def _check(self, block):
        stream = torch.cuda.current_stream()
        if block.device.type == "cuda" and stream is not block.stream:
            if stream.done.get(block.stream, 0) < block.count:
                raise Hazard("a tensor is read without a wait for the stream that fills it")
            if stream not in block.recorded:
                raise Hazard("a tensor is read without record_stream, so its memory may be reused meanwhile")


def _key(tensor):
    return tensor.untyped_storage()._cdata


def _plain_copy(tensor):
    """Without its class, as some releases of torchvision give it."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor).clone()
