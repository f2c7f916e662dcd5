"""Where a batch's tensors go: ordinary memory, pinned memory or a device."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loader_client.deliver.buffers import Buffers
from loader_client.deliver.postprocessing import (
    convert_on_device,
    convert_on_host,
    draw_patches,
    erase_on_device,
    erase_on_host,
    factors,
)
from loader_client.deliver.tensors import map_tensors
from loader_client.errors import LoaderError
from loader_protocol.samples import Dtype, Finish

Deferred = Callable[[], Any]
"""The part of the work that must run on the trainer's thread."""

_OWN_FRAME_BYTES = 1 << 16


def numpy_dtype(dtype: Dtype) -> np.dtype[Any]:
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


class Placement:
    """Made on the trainer's thread, because the current CUDA device belongs to a thread."""

    def __init__(self, device: torch.device, pin_memory: bool, channels_last: bool) -> None:
        cuda = torch.cuda.is_available() if pin_memory or device.type == "cuda" else False
        if device.type == "cuda" and not cuda:
            raise LoaderError(f'device="{device}" needs a GPU, and torch finds none. Use device="cpu".')
        if pin_memory and not cuda:
            warnings.warn("pin_memory=True has no effect: torch finds no GPU.", stacklevel=2)
        self._gpu = None
        if cuda:
            named = device.index if device.type == "cuda" else None
            self._gpu = torch.device("cuda", torch.cuda.current_device() if named is None else named)
        self._device = self._gpu if self._gpu and device.type == "cuda" else device
        self._stream = torch.cuda.Stream(self._device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._channels_last = channels_last
        self._buffers = Buffers()
        self._factors: dict[Finish, Deferred] = {}

    def stack(
        self, parts: list[NDArray[Any]], dtype: Dtype, finish: Finish | None, erased: NDArray[Any] | None
    ) -> Deferred:
        """Join arrays along their first axis into one postprocessed tensor. Runs on the receive thread."""
        patches = draw_patches(erased, parts[0].shape[1], finish) if finish and erased is not None else []
        with self._on_gpu():
            if self._device.type == "cpu":
                tensor = self._join(parts, dtype, finish)
                erase_on_host(tensor, patches)
                return lambda: tensor
            arrive = self._upload(self._join(parts, dtype, None))
            if not finish:
                return arrive
            scaling = self._upload_factors(finish) if finish.scale else None
            flat = [patch.fill.ravel() for patch in patches]
            fills = self._upload(self._join(flat, "float32", None)) if flat else None

        def postprocess_on_device() -> torch.Tensor:
            result = convert_on_device(arrive(), finish, scaling() if scaling else None)
            if fills:
                erase_on_device(result, patches, fills())
            return result

        return postprocess_on_device

    def stack_mixed(self, parts: list[NDArray[Any]], finishes: list[Finish | None]) -> Deferred:
        """As `stack`, where each part has a conversion of its own, or none. The host converts them."""
        if len(set(finishes)) == 1 and (finish := finishes[0]):
            return self.stack(parts, "uint8", finish, None)
        dtypes = [
            finish.dtype if finish else part.dtype for part, finish in zip(parts, finishes, strict=True)
        ]
        with self._on_gpu():
            tensor = self._fill(parts, finishes, np.result_type(*dtypes).name)  # type: ignore[arg-type]
            return (lambda: tensor) if self._device.type == "cpu" else self._upload(tensor)

    def move(self, batch: Any) -> Any:
        """Place the tensors in what a `collate_fn` returned. Runs on the trainer's thread."""
        if self._channels_last:
            batch = map_tensors(batch, _interleave)
        with self._on_gpu():
            if self._gpu:
                batch = map_tensors(batch, _pin, "pin_memory")
            if self._device.type != "cpu":
                batch = map_tensors(batch, self._move_tensor, "to", self._move_object)
        return batch

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        # Only CUDA keeps the source of a copy alive until it is done. MPS would read freed memory.
        if self._stream is None:
            return tensor.to(self._device)
        return _pin(tensor).to(self._device, non_blocking=True)  # A batch's own `pin_memory` may skip some.

    def _move_object(self, to: Callable[..., Any]) -> Any:
        if self._stream is not None and "non_blocking" in inspect.signature(to).parameters:
            return to(self._device, non_blocking=True)
        return to(self._device)

    def _on_gpu(self) -> contextlib.AbstractContextManager[Any]:
        """Pinned memory would otherwise start a context on GPU 0."""
        return torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext()

    def _upload_factors(self, finish: Finish) -> Deferred:
        """They are uploaded once, and serve every batch."""
        if finish not in self._factors:
            staged = torch.from_numpy(factors(finish))
            self._factors[finish] = self._upload(staged.pin_memory() if self._gpu else staged)
        return self._factors[finish]

    def _join(self, parts: list[NDArray[Any]], dtype: Dtype, finish: Finish | None) -> torch.Tensor:
        if len(parts) == 1 and not finish and dtype != "bfloat16" and self._can_adopt(parts[0], dtype):
            return torch.from_numpy(parts[0])
        wanted = finish.dtype if finish else dtype
        # Halves are computed in float32, so that they are rounded once.
        working: Dtype = "float32" if finish and wanted in ("float16", "bfloat16") else wanted
        tensor = self._fill(parts, [finish] * len(parts), working)
        if working == wanted:
            return tensor
        return self._empty(tuple(tensor.shape), wanted)[0].copy_(tensor)

    def _fill(self, parts: list[NDArray[Any]], finishes: list[Finish | None], dtype: Dtype) -> torch.Tensor:
        tensor, out = self._empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
        start = 0
        for part, finish in zip(parts, finishes, strict=True):
            if finish and finish.scale:
                self._convert(part, out[start : start + len(part)], finish)
            else:
                _copy(part, out[start : start + len(part)])
            start += len(part)
        return tensor

    def _can_adopt(self, part: NDArray[Any], dtype: Dtype) -> bool:
        """Whether a received frame can be the tensor's memory. A small one shares its memory with others."""
        frame = part
        while isinstance(frame.base, np.ndarray):
            frame = frame.base
        whole = isinstance(frame.base, memoryview) and len(frame.base.obj) == part.nbytes >= _OWN_FRAME_BYTES
        plain = not self._gpu and not self._channels_last and part.dtype == dtype
        return whole and plain and part.flags.writeable and part.flags.aligned

    @staticmethod
    def _convert(part: NDArray[Any], out: NDArray[Any], finish: Finish) -> None:
        if out.flags.c_contiguous:
            convert_on_host(part, out, finish)
            return
        planar = np.empty(out[:1].shape, out.dtype)
        for row in range(len(part)):
            convert_on_host(part[row : row + 1], planar, finish)
            _copy(planar, out[row : row + 1])

    def _empty(self, shape: tuple[int, ...], dtype: Dtype) -> tuple[torch.Tensor, NDArray[Any]]:
        """A new host tensor, and an array through which to fill it."""
        interleaved = self._channels_last and len(shape) == 4
        if interleaved:
            shape = (shape[0], *shape[2:], shape[1])
        if self._gpu:  # Always a fresh one: torch reuses pinned memory only once its copies are done.
            tensor = torch.empty(shape, dtype=getattr(torch, numpy_dtype(dtype).name), pin_memory=True)
        else:
            tensor = torch.from_numpy(self._buffers.empty(shape, numpy_dtype(dtype)))
        if interleaved:
            tensor = tensor.permute(0, 3, 1, 2)
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor, tensor.numpy()

    def _upload(self, staged: torch.Tensor) -> Deferred:
        if self._stream is None:
            return functools.cache(functools.partial(staged.to, self._device))  # Blocking, for MPS's sake.
        with torch.cuda.stream(self._stream):
            tensor = staged.to(self._device, non_blocking=True)
            copied = self._stream.record_event()

        def arrive() -> torch.Tensor:
            current = torch.cuda.current_stream(tensor.device)
            current.wait_event(copied)
            tensor.record_stream(current)
            return tensor

        return arrive


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.device.type == "cpu" else tensor


def _interleave(tensor: torch.Tensor) -> torch.Tensor:
    images = tensor.dim() == 4 and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.contiguous(memory_format=torch.channels_last) if images else tensor


def _copy(source: NDArray[Any], out: NDArray[Any]) -> None:
    if out.flags.c_contiguous:
        out[...] = source
    else:  # Channels last. By channel, NumPy's inner loop is a whole plane instead of three values.
        for channel in range(out.shape[1]):
            out[:, channel] = source[:, channel]
