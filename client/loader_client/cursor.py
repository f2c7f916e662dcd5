"""Where a trainer is, and where its next pass starts.

- A pass starts the epoch after the last one, complete or not, from its beginning.
- `set_epoch` and `restore` override that for one pass.
- `set_epoch(e)` keeps a restored place in epoch e that no pass has used yet.
- The pass that moved the cursor last holds it, until it ends or is dropped, or the user chooses a place.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple


class Position(NamedTuple):
    epoch: int
    samples: int = 0
    """Handed out so far, over all ranks. With a sampler that shards itself, on each rank."""
    complete: bool = False


@dataclass
class Cursor:
    place: Position = Position(0)  # noqa: RUF009 (a tuple)
    """What a checkpoint records."""
    draw: str = ""
    """The checksum of the sampler's draw that `place` counts in, if a pass has made one."""
    _next: Position | None = Position(0)  # noqa: RUF009
    _restored: Position | None = None
    _holder: weakref.ref[Any] | None = None
    chosen: bool = False
    """Whether the user has ever chosen an epoch."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holder": None}

    @property
    def abandoned(self) -> bool:
        """Whether the last pass stopped early, and nothing says where the next one starts."""
        return not self.pending and not self.place.complete

    @property
    def pending(self) -> bool:
        """Whether the user has chosen a place that no pass has used yet."""
        return bool(self._next or self._restored)

    @property
    def holder(self) -> object:
        return self._holder and self._holder()

    @property
    def upcoming(self) -> Position:
        return self._next or Position((self._restored or self.place).epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        if not (self._restored and self._restored.epoch == epoch):
            self._restored = None
        self._next = self._choose(self._restored or Position(epoch))

    def restore(self, place: Position) -> None:
        self._restored = self._choose(place)
        self._next = None if place.complete else place

    def begin(self, start: Position) -> None:
        """A pass uses up the choice of its start."""
        if start == self.upcoming:
            self._next = self._restored = None

    def move(self, holder: object, place: Position, draw: str) -> None:
        self._holder, self.place, self.draw = weakref.ref(holder), place, draw

    def release(self, holder: object) -> None:
        if self.holder is holder:
            self._holder = None

    def _choose(self, place: Position) -> Position:
        self._holder, self.place, self.draw, self.chosen = None, place, "", True
        return place
