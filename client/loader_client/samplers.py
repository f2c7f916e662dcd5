"""The user's sampler: how to draw from it repeatably, and whether it takes one rank's share by itself."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import torch

from loader_protocol.generators import Generators, keeping_states, scramble, set_global_seeds

_MEMBER = "(replica|shard|process|proc|worker|part|partition|gpu|device|host)"
_RANK = re.compile(r"(\w+_)?rank(_id)?")
_MEMBER_NUMBER = re.compile(rf"{_MEMBER}(_?(id|idx|index))?")
_WORLD_SIZE = re.compile(rf"(\w+_)?world(_?size)?|(n_?|num_|total_)?({_MEMBER}|rank)e?s|{_MEMBER}_count")
DEEPEST = 8
_MOST_WRAPPED = 64


class Share(NamedTuple):
    """What a sampler that shards itself says about its rank."""

    sampler: Any
    """The user's sampler, or the one that it wraps."""
    rank: int | None
    world_size: int | None


def find_share(sampler: Any, depth: int = 0) -> Share | None:
    """Look for a rank among the attributes of a sampler, and of the samplers that it wraps."""
    rank, world_size = _number(sampler, _RANK), _number(sampler, _WORLD_SIZE)
    if rank is None and world_size:  # Alone, `device` or `part` would mean something else.
        rank = _number(sampler, _MEMBER_NUMBER)
    if rank is not None or isinstance(getattr(sampler, "num_replicas", None), Integral):
        return None if world_size == 1 else Share(sampler, rank, world_size)
    for value in _attributes(sampler).values() if depth < DEEPEST else ():
        values = value.values() if isinstance(value, dict) else value
        few = isinstance(value, list | tuple | dict) and len(value) <= _MOST_WRAPPED
        for inner in filter(is_sampler, values if few else [value]):
            if share := find_share(inner, depth + 1):
                return share
    return None


@contextlib.contextmanager
def seeded(sampler: Any, seed: int, epoch: int, batches: bool) -> Iterator[None]:
    """Set the sampler's epoch, seed every generator that it may draw from, and put those back afterwards."""
    owned = Generators(sampler)
    with keeping_states(owned.found):
        # Before `set_epoch`, which may draw too, or seed a generator in a way of its own.
        owned.seed(seed)
        _seed_globals(scramble(seed))
        # torch's BatchSampler leaves it to the loop to set the epoch of the sampler that it wraps.
        for each in (sampler, getattr(sampler, "sampler", None) if batches else None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
                break
        # Saved states hold checksums of draws under exactly these seeds.
        _seed_globals(seed)
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        yield


def _seed_globals(seed: int) -> None:
    set_global_seeds(seed, seed % 2**32, seed)


def _attributes(value: object) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def is_sampler(value: object) -> bool:
    other = isinstance(value, Iterator | torch.utils.data.Dataset) or hasattr(value, "__getitem__")
    return isinstance(value, Iterable) and not other


def _number(sampler: object, pattern: re.Pattern[str]) -> int | None:
    """The value of the attribute with such a name. The usual names win, as `rank` does over `local_rank`."""
    names = [name for name in dir(sampler) if pattern.fullmatch(name.strip("_").lower())]
    usual = ("rank", "global_rank", "num_replicas", "world_size")
    for name in sorted(names, key=lambda name: name.strip("_") not in usual):
        value = getattr(sampler, name, None)
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
            return int(value)
    return None
