"""Where a trainer is, and where its next pass starts.

- A pass starts the epoch after the last one, complete or not, from its beginning.
- `set_epoch` and `restore` override that for one pass.
- `set_epoch(e)` keeps a restored place in epoch e that no pass has used yet.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    epoch: int
    samples: int = 0
    """Handed out so far, over all ranks."""
    complete: bool = False


@dataclass
class Cursor:
    place: Place = Place(0)  # noqa: RUF009 (a tuple)
    """What a checkpoint records."""
    _next: Place | None = Place(0)  # noqa: RUF009
    _restored: bool = False
    chosen: bool = False
    """Whether the user has ever chosen an epoch."""

    @property
    def abandoned(self) -> bool:
        """Whether the last pass stopped early, and nothing says where the next one starts."""
        return self._next is None and not self.place.complete

    def set_epoch(self, epoch: int) -> None:
        if not (self._restored and self.place.epoch == epoch):
            self.place, self._restored = Place(epoch), False
        self._next, self.chosen = self.place, True

    def restore(self, place: Place) -> None:
        self.place, self._restored, self.chosen = place, True, True
        self._next = None if place.complete else place

    def begin(self) -> Place:
        self.place = self._next or Place(self.place.epoch + 1)
        self._next, self._restored = None, False
        return self.place
