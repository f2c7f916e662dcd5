"""Replaces a library's function, also where the user's code has bound it to a name of its own."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def divert(function: Any, stand_in: Function) -> None:
    """Make a Python function or method call `stand_in(original, *args, **kwargs)`.

    The function stays the same object, so every reference to it is diverted. One that has a closure,
    or is no plain function, has been wrapped by somebody else, and is left alone.
    """
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return
    original = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(original, name, getattr(function, name))
    vars(original).update(vars(function))
    vars(function)["__wrapped__"] = original  # It keeps the signature and the source for `inspect`.
    function.__code__, function.__defaults__ = _diverted.__code__, None
    function.__kwdefaults__ = {"_stand_in": functools.partial(stand_in, original)}


def rebind(library: types.ModuleType, name: str, stand_in: Function) -> None:
    """As `divert`, for a function in C. It reaches the modules that have it under its own name."""
    function = getattr(library, name)
    if not isinstance(function, types.BuiltinFunctionType):  # Somebody else's, which may do anything.
        return

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return stand_in(function, *args, **kwargs)

    replacement.__module__ = library.__name__  # Pickle looks for it there.
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get(name) is function:
            setattr(module, name, replacement)


def diverted_call(frame: types.FrameType) -> tuple[types.CodeType, tuple[Any, ...]] | None:
    """The code that this frame runs in place of, and the arguments, if it is that of a diverted function."""
    if frame.f_code is not _diverted.__code__:
        return None
    return frame.f_locals["_stand_in"].args[-1].__code__, frame.f_locals["args"]


def _diverted(*args: Any, _stand_in: Function, **kwargs: Any) -> Any:
    return _stand_in(*args, **kwargs)
