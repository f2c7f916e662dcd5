"""Turns tickets into requests, and asks again for whatever a lost or lagging server owed.

A sample that one server cannot make is asked of one other before it counts as bad. Otherwise a host that has
lost its storage would end the run, or change the stream.
"""

import itertools
import logging
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader_client.errors import LoaderError, SampleError
from loader_client.order import Indices
from loader_client.receive.bad_samples import BadSamples
from loader_client.receive.link import Link
from loader_client.receive.pending import PendingBatch
from loader_client.receive.servers import ServerSet
from loader_client.receive.spread import LatencyTracker, owners
from loader_protocol.messages import Batch, Cancel, Confirm, Refusal, Request, Welcome
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

_MAX_REPLACEMENTS = 50


class _Doubt(NamedTuple):
    """One server's word that a sample cannot be made."""

    address: str
    reason: str


class _Need(NamedTuple):
    """Slots of a ticket that are still to be filled."""

    pending: PendingBatch
    slots: Indices
    doubt: _Doubt | None = None


@dataclass
class _Piece:
    """What one request asked for."""

    need: _Need
    link: Link
    welcome: Welcome | None
    """Tells the connection that carried the request from a later one on the same link."""
    sent: float

    @property
    def lost(self) -> bool:
        return self.link.welcome is not self.welcome


class Dispatcher:
    def __init__(self, server_set: ServerSet) -> None:
        self.waited = 0.0
        self._server_set = server_set
        self._latency = LatencyTracker()
        self._ids = itertools.count()
        self._turns = itertools.count()
        self._unsent: list[_Need] = []
        self._pieces: dict[int, _Piece] = {}
        self._reported: set[str] = set()
        self._bad = BadSamples()
        self._checksums: dict[int, tuple[Indices, int]] = {}

    def submit(self, pending: PendingBatch) -> None:
        self._unsent.append(_Need(pending, np.arange(len(pending.positions))))

    def confirm(self, pending: PendingBatch, now: float) -> None:
        pending.guess = False
        for number, piece in self._pieces.items():
            if piece.need.pending is pending and not piece.lost:
                piece.sent = now
                piece.link.send(Confirm(number))

    def cancel(self, pending: PendingBatch) -> None:
        self._unsent = [need for need in self._unsent if need.pending is not pending]
        for number in [number for number, piece in self._pieces.items() if piece.need.pending is pending]:
            self._withdraw(number)

    def answered(self, batch: Batch, now: float) -> None:
        if not (piece := self._pieces.get(batch.id)):
            return
        pending, remaining, doubt = piece.need
        if sum(run.count for run in batch.runs) != len(remaining) or any(r.count < 1 for r in batch.runs):
            raise LoaderError(f"The server at {piece.link.address} sent the wrong number of samples.")
        del self._pieces[batch.id]
        pending.shared += batch.shared
        bad: dict[int, str] = {}
        for run in batch.runs:
            slots, remaining = remaining[: run.count], remaining[run.count :]
            if run.bad:
                bad[int(slots[0])] = run.bad
            else:
                if self._bad and not pending.field_name:
                    self._bad.mended(pending.indices[slots])
                pending.fill(slots, run)
        if (
            batch.bad and len(self._server_set.serving()) == 1
        ):  # Among several, one may have lost its storage.
            self._bad.add(np.frombuffer(batch.bad, "<i8", len(batch.bad) // 8))
        if bad:
            self._ask_again(piece, bad)
            return
        if doubt:
            text = f"The server at {doubt.address} fails where another does not: {doubt.reason}"
            self._warn(doubt.address, text)
        if not pending.guess:
            self._latency.answered(piece.link.address, now - piece.sent)

    def refused(self, number: int, refusal: Refusal) -> None:
        if not (piece := self._pieces.pop(number, None)):
            return
        if refusal.code != "sample":
            self._fail(piece.need.pending, LoaderError(refusal.message))
        elif self._may_doubt(piece):
            self._unsent.append(piece.need._replace(doubt=_Doubt(piece.link.address, refusal.message)))
        else:
            self._fail(piece.need.pending, SampleError(refusal.message))

    def tick(self, now: float) -> None:
        serving = self._server_set.serving()
        usable = self._latency.usable(list(serving), now)
        for number, piece in list(self._pieces.items()):
            address, (pending, _, doubt) = piece.link.address, piece.need
            if len(usable) > 1 and address in usable and not pending.guess:
                others = [other for other in usable if other != address]
                if self._latency.lags(address, now - piece.sent, others):
                    self._latency.bench(address, now)
                    usable = others
            if piece.lost or (address not in usable and self._choices(usable, doubt)):
                self._withdraw(number)
                self._unsent.append(piece.need)
        if self._unsent and usable and self._server_set.started:
            self._unsent.sort(key=lambda need: (need.pending.epoch, need.pending.positions[0]))
            for need in self._unsent:
                choices = self._choices(usable, need.doubt) or self._choices(serving, need.doubt) or usable
                self._send(need, {address: serving[address] for address in choices}, now)
            self._unsent = []

    @staticmethod
    def _choices(addresses: Iterable[str], doubt: _Doubt | None) -> list[str]:
        return [address for address in addresses if not doubt or address != doubt.address]

    def _may_doubt(self, piece: _Piece) -> bool:
        return not piece.need.doubt and bool(self._server_set.serving().keys() - {piece.link.address})

    def _ask_again(self, piece: _Piece, bad: dict[int, str]) -> None:
        """All bad slots of an answer go in one request, since a server holds only so many."""
        pending, slots = piece.need.pending, np.array([*bad])
        if self._may_doubt(piece):
            self._unsent.append(_Need(pending, slots, _Doubt(piece.link.address, bad[slots[0]])))
            return
        assert piece.welcome and piece.welcome.dataset
        self._bad.add(pending.indices[slots])
        if excess := self._bad.excess(pending.order, piece.welcome.dataset):
            self._fail(pending, SampleError(f"{bad[slots[-1]]} {excess}"))
            return
        for slot, reason in bad.items():
            if pending.replaced.get(slot, 0) >= _MAX_REPLACEMENTS:
                self._fail(pending, SampleError(f"{reason} No good sample was found to replace it."))
                return
            self._warn(reason, f"{reason} Another sample takes its place.")
            pending.replace(slot)
        self._unsent.append(_Need(pending, slots))

    def _send(self, need: _Need, servers: dict[str, list[Link]], now: float) -> None:
        pending, slots, doubt = need
        shares = [slots]
        if len(servers) > 1:
            weights = {a: max(1, link.welcome.loaders) for a, [link, *_] in servers.items() if link.welcome}
            chosen = owners(pending.indices[slots], weights)
            if doubt:  # It stays whole, so that the answer settles the doubt.
                chosen[:] = chosen[0]
            shares = [slots[chosen == number] for number in range(len(servers))]
        turn = next(self._turns)
        for lanes, share in zip(servers.values(), shares, strict=True):
            if len(share):
                number, link = next(self._ids), lanes[turn % len(lanes)]
                self._pieces[number] = _Piece(need._replace(slots=share), link, link.welcome, now)
                keys = (
                    array[share].astype("<i8").tobytes() for array in (pending.positions, pending.indices)
                )
                positions, indices = keys
                link.send(
                    Request(
                        number, pending.seed, pending.epoch, positions, indices,
                        pending.field_name, pending.guess, self.waited, self._checksum(pending.order),
                    )
                )  # fmt: skip

    def _checksum(self, order: Indices) -> int:
        """Remembered for two orders, since prefetching crosses into the next epoch."""
        if id(order) not in self._checksums:
            latest = list(self._checksums.items())[-1:]
            self._checksums = dict([*latest, (id(order), (order, zlib.crc32(order.tobytes())))])
        return self._checksums[id(order)][1]

    def _withdraw(self, number: int) -> None:
        piece = self._pieces.pop(number)
        if not piece.lost:
            piece.link.send(Cancel(number))

    def _warn(self, subject: str, text: str) -> None:
        """Once for each subject."""
        if subject not in self._reported:
            self._reported.add(subject)
            log.warning("%s", printable(text))

    def _fail(self, pending: PendingBatch, error: LoaderError) -> None:
        self.cancel(pending)
        pending.settle(error)
