"""Where a trainer is, and where its next pass starts, and how a checkpoint records that.

- A pass starts the epoch after the last one, complete or not, from its beginning.
- `set_epoch` and `restore` override that for one pass.
- `set_epoch(e)` keeps a restored position in epoch e that no pass has used yet.
- A pass keeps the parameters that it began with. `set_params` is for the next, also if that is a restored one.
- The pass that moved the cursor last holds it, until it ends or is dropped, or the user chooses a position.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loader_client.errors import LoaderError
from loader_protocol.messages import Params

STATE_VERSION = 1

Invariants = dict[str, object]
"""What must be the same for a saved position to mean the same. A state leaves out those that are None."""


class Position(NamedTuple):
    epoch: int
    samples: int = 0
    """Handed out so far, over all ranks. With a sampler that shards itself, on each rank.

    A batch sampler's batches count as one each.
    """
    complete: bool = False
    by_bucket: tuple[int, ...] = ()
    params: Params = {}
    """Those that the user has set for the pass."""


@dataclass
class Cursor:
    position: Position = Position(0)  # noqa: RUF009 (a tuple)
    """What a checkpoint records."""
    draw: str = ""
    """The checksum of the sampler's draw that `position` counts in, if a pass has made one."""
    _next: Position | None = Position(0)  # noqa: RUF009
    _restored: Position | None = None
    _holder: weakref.ref[Any] | None = None
    epoch_chosen: bool = False
    """Whether the user has ever chosen an epoch."""
    params: Params = field(default_factory=dict)
    """For passes that start from the beginning of an epoch."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holder": None}

    @property
    def abandoned(self) -> bool:
        """Whether the last pass stopped early, and nothing says where the next one starts."""
        return not self.has_next_start and not self.position.complete

    @property
    def has_next_start(self) -> bool:
        """Whether the user has chosen a position that no pass has used yet."""
        return bool(self._next or self._restored)

    @property
    def holder(self) -> object:
        return self._holder and self._holder()

    @property
    def upcoming(self) -> Position:
        return self._next or Position((self._restored or self.position).epoch + 1, params=self.params)

    @property
    def epoch(self) -> int:
        """That of the pass under way, or else of the next."""
        return (self.position if self.holder else self.upcoming).epoch

    def set_epoch(self, epoch: int) -> None:
        if not (self._restored and self._restored.epoch == epoch):
            self._restored = None
        self._next = self._choose(self._restored or Position(epoch, params=self.params))

    def set_params(self, values: Params) -> None:
        self.params = self.params | values
        if before := self._next:
            self._next = before._replace(params=before.params | values)
            self._restored = self._restored and self._next
            self.position = self._next if self.position == before and not self.holder else self.position

    def restore(self, position: Position, next_params: Params) -> None:
        self._restored, self.params = self._choose(position), next_params
        self._next = None if position.complete else position

    def begin(self, start: Position) -> None:
        """A pass uses up the choice of its start."""
        if start == self.upcoming._replace(params=start.params):
            self._next = self._restored = None

    def move(self, holder: object, position: Position, draw: str) -> None:
        self._holder, self.position, self.draw = weakref.ref(holder), position, draw

    def release(self, holder: object) -> None:
        if self.holder is holder:
            self._holder = None

    def _choose(self, position: Position) -> Position:
        self._holder, self.position, self.draw, self.epoch_chosen = None, position, "", True
        return position


def save_state(position: Position, next_params: Params, invariants: Invariants) -> dict[str, Any]:
    """Plain data that holds no path, time, rank or batch size."""
    epoch, samples, complete, by_bucket, params = position
    params = next_params if complete else params
    state = {"version": STATE_VERSION, "epoch": epoch, "samples": samples, "complete": complete, **invariants}
    state |= {"by_bucket": list(by_bucket) or None, "params": params or None}
    state["next_params"] = None if next_params == params else next_params
    return copy.deepcopy({name: value for name, value in state.items() if value is not None})


def load_state(
    state: Mapping[str, Any], invariants_at: Callable[[Position], Invariants]
) -> tuple[Position, Params]:
    """And the parameters of the passes after the one that it resumes."""
    version = state.get("version")
    if isinstance(version, int) and version > STATE_VERSION:
        raise LoaderError(
            f"This state has format version {version}, and this release reads version {STATE_VERSION}. "
            "Upgrade loader-server."
        )
    kinds = [type(state.get(name)) for name in ("version", "epoch", "samples", "complete")]
    if kinds != [int, int, int, bool] or state["epoch"] < 0 or state["samples"] < 0:
        raise LoaderError(f"This is not a RemoteDataset's state_dict: its keys are {list(state)!r:.200}.")
    params, by_bucket = dict(state.get("params", {})), tuple(state.get("by_bucket", ()))
    position = Position(state["epoch"], state["samples"], state["complete"], by_bucket, params)
    for name, value in invariants_at(position).items():
        if state.get(name) != value:
            raise LoaderError(
                f"Cannot resume: the state was saved with {name} {state.get(name)!r}, and this dataset has "
                f"{name} {value!r}. Use the same data and order, or call set_epoch to start an epoch afresh."
            )
    return position, dict(state.get("next_params", params))
