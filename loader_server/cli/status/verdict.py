"""Says what limits the trainers, and what to change."""

from dataclasses import dataclass
from typing import Literal

from loader_protocol.report import DECODING, LOADER, RESIZING
from loader_server.cli.status.reading import Reading, ServerReading

Bottleneck = Literal["starting", "idle", "trainer", "storage", "decoding", "transforms", "delivery"]

_WAITING = 0.1
"""Below this share of a trainer's time, faster loading would hardly be noticed."""
_BUSY = 0.7
_COMPUTING = 0.6
_CACHED = 0.8
_FULL = 0.95
_MORE_CORES = "give the server more cores (workers), or add hosts"


@dataclass(frozen=True)
class Verdict:
    bottleneck: Bottleneck
    finding: str
    advice: str


def judge(reading: Reading) -> Verdict:
    ready = [server for server in reading.servers if server.ready]
    if not ready:
        return Verdict(
            "starting", "No server is ready.", "Building the index of a large dataset takes a while."
        )
    if not reading.trainers:
        return Verdict("idle", "No trainer is connected.", "Start one, and look again.")
    if not any(trainer.images_per_second for trainer in reading.trainers):
        return Verdict(
            "idle",
            "No batch was delivered.",
            "The trainers are busy with something else, or one batch takes longer than --interval.",
        )
    waiting = max(trainer.waiting for trainer in reading.trainers)
    if waiting < _WAITING:
        return Verdict(
            "trainer",
            f"Loading keeps up: no trainer waits more than {waiting:.0%} of its time.",
            "The models set the pace. There is nothing to change here.",
        )
    bottleneck, cause, advice = _cause(max(ready, key=lambda server: server.loader_use))
    return Verdict(bottleneck, f"A trainer waits {waiting:.0%} of its time, {cause}.", advice)


def _cause(server: ServerReading) -> tuple[Bottleneck, str, str]:
    if server.loader_use < _BUSY:
        return (
            "delivery",
            "although the workers have time to spare",
            "Raise prefetch_batches, and pass device= so that floats are made on the GPU. Check that the trainer "
            "has a free core, and the network room.",
        )
    if server.loader_cpu < _COMPUTING * server.loader_use:
        return (
            "storage",
            "and the workers wait too: for storage, or for a free core",
            "If the cores are idle, raise workers to overlap reads, or put cache.dir on a local disk and run "
            "`loader-server prepare`. If they are busy, give the server cores of its own.",
        )
    name, share = _costliest(server)
    if name == LOADER:
        return (
            "transforms",
            f"and the workers spend {share:.0%} of theirs sending samples",
            f"Return fewer or smaller values, {_MORE_CORES}.",
        )
    if name not in ("", DECODING, RESIZING):
        return (
            "transforms",
            f"and the workers spend {share:.0%} of theirs in {name}",
            f"Make it cheaper, {_MORE_CORES}.",
        )
    if server.cache_hits is None:
        return "transforms", "and the workers are busy in your Dataset", f"Make it cheaper, {_MORE_CORES}."
    if server.cache_hits >= _CACHED:
        return "transforms", "and the workers are busy with transforms", f"Use cheaper ones, {_MORE_CORES}."
    if server.cache_bytes < _FULL * server.cache_limit:
        advice = "The memory cache is still filling, so later epochs will be faster. Look again then."
    elif (server.disk_hits or 0) + server.cache_hits < _CACHED:
        advice = "Raise cache.memory, or set cache.dir and run `loader-server prepare`."
    else:
        advice = f"Raise cache.memory, {_MORE_CORES}."
    return "decoding", "and the workers are busy decoding", advice


def _costliest(server: ServerReading) -> tuple[str, float]:
    """The function with the largest share of the workers' time, if they mostly run a user's Dataset."""
    busy = server.loader_use * server.loaders
    if sum(profile.busy for profile in server.profiles) < busy / 2:
        return "", 0.0
    shares = (
        (name, min(1.0, share * profile.busy / busy))
        for profile in server.profiles
        for name, share in profile.time.items()
    )
    return max(shares, key=lambda pair: pair[1])
