"""Puts a faster kernel in front of a library's function, which keeps every call that the kernel declines."""

from typing import Any

from loader_server.intercept.patching import Function, divert
from loader_server.intercept.session import current, sped_up


def speed_up(function: Any, kernel: Function, name: str, exact: bool = False) -> None:
    """`kernel` takes the function's arguments, and returns None to decline. An `exact` one changes no byte."""
    allowed = ("auto", "exact") if exact else ("auto",)

    def stand_in(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        if current.optimize in allowed:
            try:
                result = kernel(*args, **kwargs)
            except TypeError as error:  # An argument that the kernel does not know is the library's to judge.
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
        if result is None:
            return original(*args, **kwargs)
        sped_up[name] += 1
        return result

    divert(function, stand_in)


def within(value: object, least: float, most: float) -> bool:
    """Whether this is a plain number in the range."""
    return isinstance(value, int | float) and least <= value <= most


def pair(value: Any) -> tuple[Any, Any]:
    """Across and down, from one value or two. Anything else gives two that are not `within` any range."""
    values = value if isinstance(value, list | tuple) else [value]
    return (values[0], values[-1]) if len(values) in (1, 2) else (None, None)
