"""Adds up what workers say of one dataset's user code: what was sped up, and where the time goes."""

from collections import Counter, defaultdict

from loader_protocol.report import Profile, describe_profile
from loader_server.runtime.logs import log
from loader_server.workers.messages import MAX_NAMES

_TRACE_EVERY = 251
"""Chunks. A traced one takes up to three times as long. A prime, so that it does not keep step with the epochs."""
ANNOUNCE_AFTER = 256
"""Samples. The very first pay for imports and page faults."""
_OTHER = "(other)"


class ProfileTotals:
    """The time of every chunk is shared out as in the latest traces."""

    def __init__(self, dataset: str, size: int) -> None:
        self.chunks = 0
        """Finished so far."""
        self._dataset = dataset
        self._announce_after = min(size, ANNOUNCE_AFTER)
        self._begun = self._samples = 0
        self._sped_up: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._recent: dict[str, float] = {}
        self._unshared = 0.0

    def resume(self, chunks: int, seconds: dict[str, float]) -> None:
        """Go on from what earlier servers found in so many chunks, so that traces need not start dense again."""
        if chunks and seconds:
            self._begun, self._recent = chunks, {name: part / chunks for name, part in seconds.items()}

    def wants_trace(self) -> bool:
        """Asked once for each chunk. Traces start dense, so that there soon is something to say."""
        begun = self._begun = self._begun + 1
        return begun % _TRACE_EVERY == 0 or (begun < _TRACE_EVERY and begun.bit_count() == 1)

    def add(self, profile: Profile, samples: int, seconds: float) -> None:
        self.chunks += 1
        self._samples += samples
        self._unshared += seconds
        for name, calls in profile.sped_up.items():
            self._sped_up[_bounded(name, self._sped_up)] += calls
        if profile.seconds:
            blend = Counter({name: earlier / 2 for name, earlier in self._recent.items()})
            blend.update(profile.seconds)
            self._recent = dict(blend.most_common(MAX_NAMES))
            self._share_out()
        if self._recent and 0 < self._announce_after <= self._samples:
            self._announce_after = 0
            log.info("%s: %s", self._dataset, describe_profile(self._sped_up, self._recent))

    def report(self) -> Profile:
        self._share_out()
        return Profile(dict(self._sped_up), dict(self._seconds))

    def _share_out(self) -> None:
        if total := sum(self._recent.values()):
            for name, seconds in self._recent.items():
                self._seconds[_bounded(name, self._seconds)] += self._unshared * seconds / total
            self._unshared = 0.0


def _bounded(name: str, totals: Counter[str] | dict[str, float]) -> str:
    return name if name in totals or len(totals) < 2 * MAX_NAMES else _OTHER
