"""Tells which files Python code opens, through the interpreter's audit events."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

Use = Literal["read", "read by a library", "write"]
"""Only a plain "read" has gone through Python's own `open`."""
Listener = Callable[[str, Use], None]

_EVENTS = frozenset({"open", "os.rename", "os.remove", "sqlite3.connect"})
_listeners: list[Listener] = []
_thread = threading.local()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls the listener with each absolute path before it is opened. Its own opens are not reported."""
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def report(path: Any, use: Use) -> None:
    if _listeners and not isinstance(path, int) and not getattr(_thread, "busy", False):
        _thread.busy = True
        try:
            _listeners[-1](os.path.abspath(os.fsdecode(path)), use)
        finally:
            _thread.busy = False


@functools.cache
def _install() -> None:
    """An audit hook cannot be removed, so there is only ever one."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _listeners:
        return
    if event == "sqlite3.connect":
        report(arguments[0], "read by a library")
    elif event != "open":
        report(arguments[event == "os.rename"], "write")
    elif arguments[2] & (os.O_WRONLY | os.O_CREAT):
        report(arguments[0], "write")
    else:
        report(arguments[0], "read" if arguments[1] else "read by a library")
