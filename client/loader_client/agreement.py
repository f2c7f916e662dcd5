"""Checks that the ranks of a job cut up the same order.

The first rank to arrive leaves its values in the process group's key-value store, and later ranks compare
theirs. Nobody waits, so a rank that never comes stops no other. Loaders belong together when the same lines of
code made them, so one that a single rank makes is compared with nothing.
"""

import functools
import inspect
import json
import os
import traceback
from collections import Counter
from typing import Any

import torch.distributed as dist

from loader_client.errors import LoaderError
from loader_protocol.hashing import digest

Values = dict[str, Any]

_SLOTS = 16
"""Keys are reused after this many loaders from one place in the code, or this many passes of a loader."""
_made: Counter[str] = Counter()
_inherited: list[object] = []
"""Process groups from before a fork. Their sockets belong to the parent."""


class Agreement:
    """One for each loader, made along with it."""

    def __init__(self, sharded: bool) -> None:
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
        self._site = digest(stack, sharded)
        self._number = _made[self._site]
        _made[self._site] += 1
        self.passes = 0
        """How many passes have been checked."""

    def check(
        self, ranks: tuple[int, int], topic: str, turn: int, common: Values, **own: Any
    ) -> Values | None:
        """Compare `common` with another rank's, and return all of that rank's values if it came first."""
        rank, world_size = ranks
        first = self._exchange(rank, world_size, topic, turn, common | own)
        for name, value in common.items():
            if first and first.get(name) != value:
                raise LoaderError(
                    f"The ranks disagree about the {name}: it is {value!r} on rank {rank} and {first.get(name)!r} "
                    f"on rank {first['rank']}, so they would repeat some samples and miss others. Give every rank "
                    "the same arguments (one seed, without the rank added), and call set_epoch and "
                    "load_state_dict on all of them. If each rank should read all of its own order, "
                    "pass shard=False."
                )
        return first

    def _exchange(self, rank: int, world_size: int, topic: str, turn: int, values: Values) -> Values | None:
        if not dist.is_available() or dist.group.WORLD in (None, *_inherited) or world_size == 1:
            return None
        if (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
            return None  # It is one of a subgroup, and nothing says which ranks are the others.
        store: Any = dist.distributed_c10d._get_default_store()
        age = [self._number, turn]
        mine, held = json.dumps({**values, "age": age, "rank": rank}), ""
        try:
            attempt = _attempt(os.getpid(), rank, world_size)
            key = f"{attempt}/{self._site}/{self._number % _SLOTS}/{topic}/{turn % _SLOTS}"
            while not held or json.loads(held)["age"] < age:
                before, held = held, store.compare_set(key, held, mine).decode()
                if held == before:
                    return None  # The store has been emptied.
        except RuntimeError:  # The store ends with rank 0, which may finish first.
            return None
        first: Values = json.loads(held)
        return first if first["age"] == age and first["rank"] != rank else None


@functools.cache
def _attempt(pid: int, rank: int, world_size: int) -> str:
    """Where this process's keys start. An elastic job keeps its store when it restarts its processes."""
    prefix = f"loader_client/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{world_size}"
    store: Any = dist.distributed_c10d._get_default_store()
    return f"{prefix}/{store.add(f'{prefix}/starts/{rank}', 1)}"


if dist.is_available():
    os.register_at_fork(after_in_child=lambda: _inherited.append(dist.group.WORLD))
