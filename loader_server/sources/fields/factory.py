"""A field's `factory`: the user's function, such as a tokenizer, that maps its value in the workers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from loader_server.errors import ServerError
from loader_server.runtime.user_code import Generators, blaming_user, load_factory, seed_globals
from loader_server.sample.field import AsTensor


class Factory:
    """Built once, in the fork server, and seeded anew for each sample."""

    def __init__(self, name: str, kwargs: dict[str, Any], base: Path) -> None:
        found = load_factory(name, base)
        seed_globals(0)
        with blaming_user(f"building {name}"):
            function = functools.partial(found, **kwargs) if _wants_value(found, kwargs) else found(**kwargs)
        if not callable(function):
            raise ServerError(f"{name} returned a {type(function).__name__}, not a function to call.")
        self._function, self._generators = function, Generators(function)

    def __call__(self, value: object, seed: int) -> object:
        seed_globals(seed)
        self._generators.seed(seed)
        return _stackable(self._function(value), isinstance(value, str))


def _wants_value(found: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether it is the mapping itself, as `def tokenize(text)` is, and not what makes one."""

    def takes(*arguments: object) -> bool:
        try:
            inspect.signature(found).bind(*arguments, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    return not takes() and takes(None) and not inspect.isclass(found)


def _stackable(result: Any, from_text: bool) -> object:
    """Tokenizers return lists of numbers, which would be batched by position, or a batch of one text."""
    if isinstance(result, Mapping):
        return {key: _stackable(item, from_text) for key, item in result.items()}
    if type(result) is list and _holds_numbers(result):
        array = np.array(result)
        kind = np.int64 if not array.size else np.float32 if array.dtype.kind == "f" else array.dtype
        return AsTensor(_unbatched(array.astype(kind, copy=False), from_text))
    if type(result) in (list, tuple):
        return type(result)(_stackable(item, from_text) for item in result)
    return _unbatched(result, from_text)


def _holds_numbers(items: list[Any]) -> bool:
    """Whether it is a list of numbers, or a list of such lists of one length."""
    if items and all(isinstance(item, list | tuple) for item in items):
        return len(set(map(len, items))) == 1 and all(map(_holds_numbers, items))
    return all(issubclass(kind, int | float | np.number) for kind in set(map(type, items)))


def _unbatched(value: Any, from_text: bool) -> Any:
    return value[0] if from_text and getattr(value, "ndim", 0) == 2 and len(value) == 1 else value
