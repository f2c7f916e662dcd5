"""Decides how much the disk tier may hold, and what it drops. It does no I/O and reads no clock.

- Entries are appended to segments, and only whole segments are dropped.
- A full cache keeps what it has, since evicting gains nothing under a shuffle. But it follows some of the entries
  that it refused. Once half of those have been asked for again, it knows how much time they would have saved for
  each byte, and drops the segments that saved far less meanwhile. Outdated entries save nothing.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Setting = int | Literal["auto"]

_RESERVE_SHARE, _RESERVE_MOST = 0.1, 10 << 30
_SEGMENTS = 64
_SMALLEST_SEGMENT = 256 << 10
_FILLED_SHARE = 0.98
"""Filling stops short of the limit, so that a full cache does not churn as free space flutters."""
_UNUSED_SECONDS = 30 * 86_400

_FOLLOWED = 64
_RETURN_SECONDS = 5.0
"""A request sooner than this is a repeat of the same sample, and says nothing about the next epoch."""
_SHORTEST_TRIAL = 60.0
_ADVANTAGE = 3


def limit(setting: Setting, used: int, free: int, total: int) -> int:
    """What the cache holds counts as free, so that the limit does not move as it fills."""
    room = used + free
    reserve = min(int(_RESERVE_SHARE * total), _RESERVE_MOST)
    return max(0, min(room // 2 if setting == "auto" else setting, room - reserve))


class Refusal(NamedTuple):
    """An entry for which there was no room."""

    name: int
    size: int
    seconds: float


@dataclass(slots=True)
class Segment:
    size: int = 0
    entries: int = 0
    used_at: float = 0.0
    saved: float = 0.0
    """Seconds that its entries have saved in this trial."""


@dataclass(slots=True)
class Trial:
    began: float = 0.0
    span: float = _SHORTEST_TRIAL
    """It is given up after this long, since the job that it follows may have ended."""
    waiting: dict[int, tuple[float, int]] = field(default_factory=dict)
    """When each followed entry was refused, and its size, until it is asked for again."""
    returned: int = 0
    returned_bytes: int = 0
    saved: float = 0.0
    refused_bytes: int = 0

    def follow(self, name: int, size: int, now: float) -> None:
        """Names are hashes, so the smallest are a fair sample of all that was refused before the first return."""
        if not self.returned:
            self.waiting[name] = now, size
            if len(self.waiting) > _FOLLOWED:
                del self.waiting[max(self.waiting)]


@dataclass(slots=True)
class Ledger:
    segments: dict[int, Segment] = field(default_factory=dict)
    """By number. The last is being filled."""
    trial: Trial = field(default_factory=Trial)
    threshold: tuple[float, float] = 0.0, 0.0
    """The seconds that a new entry must save for each byte, and until when."""
    index_size: int = 0

    @property
    def used(self) -> int:
        return self.index_size + sum(segment.size for segment in self.segments.values())

    @property
    def entries(self) -> int:
        return sum(segment.entries for segment in self.segments.values())

    def room(self, limit: int) -> int:
        return int(_FILLED_SHARE * limit) - self.used

    def least_worth(self, now: float) -> float:
        """Room that was taken from entries in use goes only to better ones."""
        return self.threshold[0] if now < self.threshold[1] else 0.0

    def append(self, size: int, entries: int, limit: int, new_number: int, now: float) -> tuple[int, int]:
        """The segment and the offset for these bytes."""
        number = next(reversed(self.segments), None)
        if number is None or self.segments[number].size >= max(limit // _SEGMENTS, _SMALLEST_SEGMENT):
            number, self.segments[new_number] = new_number, Segment()
        segment = self.segments[number]
        segment.size, segment.entries, segment.used_at = segment.size + size, segment.entries + entries, now
        return number, segment.size - size

    def credit(self, saved: dict[int, float], now: float) -> None:
        for number, seconds in saved.items():
            if segment := self.segments.get(number):
                segment.saved, segment.used_at = segment.saved + seconds, now

    def trim(self, limit: int, now: float) -> None:
        for number in self._least_recent():
            if self.used > limit or self.segments[number].used_at < now - _UNUSED_SECONDS:
                del self.segments[number]

    def make_room(self, size: int, limit: int, unused_since: float) -> None:
        for number in self._least_recent():
            if self.room(limit) < size and self.segments[number].used_at < unused_since:
                del self.segments[number]

    def refuse(self, refusals: list[Refusal], now: float) -> None:
        for name, size, seconds in refusals:
            if not self.trial.refused_bytes:
                self._begin(now, self.trial.span)
            elif (age := now - self.trial.began) > self.trial.span:
                # While refusals go on, the epoch may just be longer than the trial was.
                self._begin(now, 2 * self.trial.span if age < 2 * self.trial.span else _SHORTEST_TRIAL)
            trial = self.trial
            trial.refused_bytes += size
            if name not in trial.waiting:
                trial.follow(name, size, now)
            elif now - trial.waiting[name][0] >= _RETURN_SECONDS:
                del trial.waiting[name]
                trial.returned, trial.returned_bytes = trial.returned + 1, trial.returned_bytes + size
                trial.saved += seconds
                if trial.returned >= len(trial.waiting):
                    self._conclude(now)
                    self.trial = Trial(span=trial.span)
                    return

    def _begin(self, now: float, span: float) -> None:
        self.trial = Trial(now, span)
        for segment in self.segments.values():
            segment.saved = 0.0

    def _conclude(self, now: float) -> None:
        """Segments that were written during the trial have had no chance to save anything."""
        trial = self.trial
        followed = trial.returned_bytes + sum(size for _, size in trial.waiting.values())
        bar, wanted = trial.saved / followed / _ADVANTAGE, trial.refused_bytes
        for number, segment in sorted(self.segments.items(), key=lambda item: _worth(item[1])):
            if wanted > 0 and _worth(segment)[0] < bar and (segment.saved or segment.used_at < trial.began):
                wanted -= self.segments.pop(number).size
                if segment.saved:
                    self.threshold = bar, now + 2 * (now - trial.began)

    def _least_recent(self) -> list[int]:
        return sorted(self.segments, key=lambda number: self.segments[number].used_at)


def _worth(segment: Segment) -> tuple[float, float]:
    return segment.saved / max(1, segment.size), segment.used_at
