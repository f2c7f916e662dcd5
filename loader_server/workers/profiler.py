"""Finds out, by the user's own names, what a chunk of the user's code spends its time on.

It uses `sys.settrace`, which needs no signal, timer or thread. A sampling thread would only see the calls that
release the GIL. Tracing slows the chunk down, so the server asks for it rarely.
"""

import contextlib
import functools
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from loader_protocol.generators import is_installed
from loader_protocol.report import DECODING, LOADER, RESIZING, Profile
from loader_server.intercept.patching import diverted_call
from loader_server.intercept.session import sped_up
from loader_server.workers.messages import MAX_NAMES

_NAME_LENGTH = 80
_PAUSE_SECONDS = 1e-4
_CALLS = ("__call__", "forward")
_METHODS = (*_CALLS, "__getitem__", "__getitems__", "__iter__")
_OURS = ("loader_server.", "loader_protocol.", "loader_client.")
_STEPS = {
    "loader_server.decode.": DECODING,
    "PIL.ImageFile.ImageFile.load": DECODING,
    "torchvision.io.image.decode_": DECODING,
    "loader_server.sample.resample.": RESIZING,
}
"""By the start of a function's full name. A lazy image does these late, inside whatever first wants its pixels."""


@contextlib.contextmanager
def profiling(traced: bool) -> Iterator[Profile]:
    """Gives a profile that is filled in at the end of the block. It has `seconds` only if `traced`."""
    profile = Profile()
    # A debugger or a coverage tool keeps its place.
    tracer = _Tracer() if traced and sys.gettrace() is None else None
    sped_up.clear()
    if tracer:
        sys.settrace(tracer.on_call)
    try:
        yield profile
    finally:
        if tracer and sys.gettrace() == tracer.on_call:
            sys.settrace(None)
            tracer.charge()
            for name, seconds in sorted(tracer.seconds.items(), key=lambda item: -item[1])[:MAX_NAMES]:
                profile.seconds[name[:_NAME_LENGTH]] = seconds
        profile.sped_up.update(sped_up)


class _Tracer:
    """Time goes to the innermost function that has a name worth showing."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._stack = [LOADER]
        self._since, self._cpu, self._waits = time.perf_counter(), time.process_time(), _count_waits()

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            name = _frame_name(frame)
        except Exception:  # It would surface in the user's code, whose classes may be odd in any way.
            return None
        if not name:
            return None
        self.charge()
        self._stack.append(name)
        frame.f_trace_lines = False
        return self._in_frame

    def charge(self) -> None:
        """A wait for storage is the function's time. A wait for a core, which may strike anywhere, is not."""
        now, cpu = time.perf_counter(), time.process_time()
        spent = now - self._since
        if spent > cpu - self._cpu + _PAUSE_SECONDS:
            before, self._waits = self._waits, _count_waits()
            if self._waits == before:
                spent = cpu - self._cpu
        self.seconds[self._stack[-1]] += spent
        self._since, self._cpu = now, cpu

    def _in_frame(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return" and len(self._stack) > 1:
            self.charge()
            self._stack.pop()
        return self._in_frame


def _count_waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


_names: dict[int, tuple[str, CodeType]] = {}
"""By id, since code is slow to hash. Holding the code keeps its id its own."""


def _frame_name(frame: FrameType) -> str:
    code, arguments = frame.f_code, None
    if code.co_name == "_diverted":
        code, arguments = diverted_call(frame) or (code, None)
    if (known := _names.get(id(code))) is None:
        known = _names[id(code)] = _function_name(code, str(frame.f_globals.get("__name__"))), code
    if (name := known[0]) not in _METHODS:
        return name
    kind: type = type(arguments[0] if arguments else frame.f_locals.get(code.co_varnames[0]))
    return _method_name(kind, name)


def _function_name(code: CodeType, module: str) -> str:
    """Empty if its time counts as its caller's, and a bare method name if the class of `self` decides."""
    full = f"{module}.{code.co_qualname}"
    for start, step in _STEPS.items():
        if full.startswith(start):
            return step
    if code.co_name in _METHODS and code.co_argcount:
        return code.co_name
    # A function with two stand-ins is diverted twice, and only the inner frame knows its name.
    generated = code.co_name.startswith(("<", "_diverted")) or "__create_fn__" in code.co_qualname
    if generated or full.startswith(_OURS) or is_installed(code.co_filename):
        return ""
    return code.co_qualname.rpartition("<locals>.")[2]


@functools.lru_cache(maxsize=1024)
def _method_name(kind: type, method: str) -> str:
    """A transform goes by its class, and a Dataset's method by both. Other classes of libraries have no name."""
    module = str(kind.__module__)
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if module.startswith(_OURS):
        return kind.__name__ if "loader_server.transforms.transform.Transform" in bases else ""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or module.startswith(("numpy", "torch._")):
        return ""
    if method in _CALLS:
        return kind.__name__
    is_users = not is_installed(str(getattr(sys.modules.get(module), "__file__", "")))
    return f"{kind.__name__}.{method}" if is_users or "torch.utils.data.dataset.Dataset" in bases else ""
