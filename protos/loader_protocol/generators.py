"""Seeds the random generators that user code draws from: the global ones, and those that objects own."""

import contextlib
import functools
import gc
import itertools
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

Seeder = Callable[[int], object]

_MASK = (1 << 64) - 1
_DEEPEST = 60
_PROBED = 256
"""A longer list or dict is taken for data, and left, if this many of its items hold no generator."""
_DATA = (str, bytes, int, float, np.ndarray, np.generic, set, frozenset, type(None))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]
_seed_twister = super(random.Random, _RANDOM).seed
"""What `random.seed` comes to for an int, after checks that would be paid for each sample."""


def scramble(seed: int) -> int:
    """SplitMix64's mix: near seeds give unrelated 64-bit words."""
    x = (seed + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def is_installed(path: str) -> bool:
    """Whether a Python file is a library's, and not the user's own."""
    return "-packages/" in path or path.startswith((_STANDARD_LIBRARY, "<frozen "))


def set_global_seeds(for_random: int, for_numpy: int, for_torch: int) -> None:
    """Seed `random`, NumPy (from 32 bits) and, if it is imported, torch on the CPU."""
    _seed_twister(for_random)
    _RANDOM.gauss_next = None
    np.random.seed(for_numpy)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)  # `torch.manual_seed` takes 100 times as long.


@contextlib.contextmanager
def keeping_states(generators: Iterable[Any]) -> Iterator[None]:
    """Put these generators, and the global ones, back as they were."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as restore:
        for each in (random, np.random, *([torch.default_generator] if torch else []), *generators):
            if isinstance(each, np.random.Generator):
                restore.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif hasattr(each, "get_state"):
                restore.callback(each.set_state, each.get_state())
            elif not isinstance(each, random.SystemRandom):
                restore.callback(each.setstate, each.getstate())
        yield


class Generators:
    """Finds, once, every generator of `random`, NumPy or torch that an object can reach.

    It follows attributes, containers, closures, and the globals that the user's own functions name.
    """

    def __init__(self, owner: object) -> None:
        self.found: list[object] = []
        self._seeders: list[Seeder] = []
        self._visit(owner, {}, 0)

    def __len__(self) -> int:
        return len(self._seeders)

    def seed(self, seed: int) -> None:
        """Set each to a stream of its own, which also differs from those of `seed_globals(seed)`."""
        for seeder in self._seeders:
            seed = scramble(seed ^ 1)
            seeder(seed)

    def _visit(self, value: Any, seen: dict[int, object], depth: int) -> None:
        if issubclass(type(value), _DATA) or id(value) in seen or depth > _DEEPEST:
            return
        seen[id(value)] = value
        if seeder := _seeder(value):
            self.found.append(value)
            self._seeders.append(seeder)
            return
        parts, before = iter(_parts(value)), len(self)
        for part in itertools.islice(parts, _PROBED):
            self._visit(part, seen, depth + 1)
        if len(self) > before or type(value) not in (list, tuple, dict):
            for part in parts:
                self._visit(part, seen, depth + 1)


def _seeder(value: Any) -> Seeder | None:
    kind = type(value)
    if issubclass(kind, np.random.RandomState):
        return lambda seed: value.seed(seed >> 32)
    if issubclass(kind, random.Random):
        return lambda seed: value.seed(seed)
    if issubclass(kind, np.random.Generator):
        return functools.partial(_seed_bits, value.bit_generator)
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Generator):
        return lambda seed: value.manual_seed(seed)
    return None


def _seed_bits(bits: Any, seed: int) -> None:
    if type(bits) is np.random.PCG64:  # NumPy's default. Its own seeding takes five times as long.
        state: Any = {"state": seed << 64 | scramble(seed), "inc": seed << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(seed).state


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind in (list, tuple, dict):
        parts: Iterable[object] = value.values() if kind is dict else value
        return parts
    if kind is FunctionType:
        names = () if is_installed(value.__code__.co_filename) else _names(value.__code__)
        return [
            value.__closure__,
            value.__defaults__,
            value.__kwdefaults__,
            *map(value.__globals__.get, names),
        ]
    if issubclass(kind, ModuleType):
        return vars(value).values() if _is_users(value) else ()
    if issubclass(kind, type):
        own = _is_users(sys.modules.get(value.__module__))
        return [*vars(value).values(), *value.__bases__] if own else ()
    if str(kind.__module__).startswith("loader_client."):  # A sampler may hold its loader, which has threads.
        return ()
    return gc.get_referents(value)


def _names(code: CodeType) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(inner)]


def _is_users(module: ModuleType | None) -> bool:
    path = module and vars(module).get("__file__")
    return isinstance(path, str) and path.startswith("/") and not is_installed(path)
