"""Turns tickets into requests, and asks again for whatever a lost or lagging server owed."""

import itertools
import logging
from dataclasses import dataclass

import numpy as np

from loader_client.errors import LoaderError, SampleError
from loader_client.order import Indices
from loader_client.receive.fleet import Fleet
from loader_client.receive.link import Link
from loader_client.receive.spread import Pace, owners
from loader_client.receive.ticket import Ticket
from loader_protocol.messages import Batch, Cancel, Confirm, Refusal, Request, Welcome
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

_MAX_REPLACEMENTS = 50


@dataclass
class _Piece:
    """The slots of a ticket that one request asked for."""

    ticket: Ticket
    slots: Indices
    link: Link
    welcome: Welcome | None
    """Tells the connection that carried the request from a later one on the same link."""
    sent: float

    @property
    def lost(self) -> bool:
        return self.link.welcome is not self.welcome


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.waited = 0.0
        self._fleet = fleet
        self._pace = Pace()
        self._ids = itertools.count()
        self._turns = itertools.count()
        self._unsent: list[tuple[Ticket, Indices]] = []
        self._pieces: dict[int, _Piece] = {}
        self._reported: set[str] = set()

    def submit(self, ticket: Ticket) -> None:
        self._unsent.append((ticket, np.arange(len(ticket.positions))))

    def confirm(self, ticket: Ticket, now: float) -> None:
        ticket.guess = False
        for number, piece in self._pieces.items():
            if piece.ticket is ticket and not piece.lost:
                piece.sent = now
                piece.link.send(Confirm(number))

    def cancel(self, ticket: Ticket) -> None:
        self._unsent = [entry for entry in self._unsent if entry[0] is not ticket]
        for number in [number for number, piece in self._pieces.items() if piece.ticket is ticket]:
            self._withdraw(number)

    def answered(self, batch: Batch, now: float) -> None:
        if not (piece := self._pieces.get(batch.id)):
            return
        if sum(run.count for run in batch.runs) != len(piece.slots) or any(r.count < 1 for r in batch.runs):
            raise LoaderError(f"The server at {piece.link.address} sent the wrong number of samples.")
        del self._pieces[batch.id]
        ticket, start = piece.ticket, 0
        ticket.shared += batch.shared
        if not ticket.guess:
            self._pace.answered(piece.link.address, now - piece.sent)
        for run in batch.runs:
            slots = piece.slots[start : start + run.count]
            start += run.count
            if not run.bad:
                ticket.fill(slots, run)
            elif ticket.replaced.get(int(slots[0]), 0) < _MAX_REPLACEMENTS:
                self._replace(ticket, slots, run.bad)
            else:
                self._fail(ticket, SampleError(f"{run.bad} No good sample was found to replace it."))
                return

    def refused(self, number: int, refusal: Refusal) -> None:
        if piece := self._pieces.pop(number, None):
            self._fail(
                piece.ticket, (SampleError if refusal.code == "sample" else LoaderError)(refusal.message)
            )

    def tick(self, now: float) -> None:
        serving = self._fleet.serving()
        usable = self._pace.usable(list(serving), now)
        for number, piece in list(self._pieces.items()):
            address = piece.link.address
            if len(usable) > 1 and address in usable and not piece.ticket.guess:
                others = [other for other in usable if other != address]
                if self._pace.lags(address, now - piece.sent, others):
                    self._pace.bench(address, now)
                    usable = others
            if piece.lost or address not in usable:
                self._withdraw(number)
                self._unsent.append((piece.ticket, piece.slots))
        if self._unsent and usable and self._fleet.started:
            self._unsent.sort(key=lambda entry: (entry[0].epoch, entry[0].positions[0]))
            for ticket, slots in self._unsent:
                self._send(ticket, slots, {address: serving[address] for address in usable}, now)
            self._unsent = []

    def _send(self, ticket: Ticket, slots: Indices, servers: dict[str, list[Link]], now: float) -> None:
        shares = [slots]
        if len(servers) > 1:
            weights = {a: max(1, link.welcome.loaders) for a, [link, *_] in servers.items() if link.welcome}
            chosen = owners(ticket.indices[slots], weights)
            shares = [slots[chosen == number] for number in range(len(servers))]
        turn = next(self._turns)
        for lanes, share in zip(servers.values(), shares, strict=True):
            if len(share):
                number, link = next(self._ids), lanes[turn % len(lanes)]
                self._pieces[number] = _Piece(ticket, share, link, link.welcome, now)
                keys = (array[share].astype("<i8").tobytes() for array in (ticket.positions, ticket.indices))
                positions, indices = keys
                link.send(
                    Request(
                        number, ticket.seed, ticket.epoch, positions, indices,
                        ticket.field_name, ticket.guess, self.waited,
                    )
                )  # fmt: skip

    def _withdraw(self, number: int) -> None:
        piece = self._pieces.pop(number)
        if not piece.lost:
            piece.link.send(Cancel(number))

    def _replace(self, ticket: Ticket, slots: Indices, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            log.warning("%s Another sample takes its place.", printable(reason))
        ticket.replace(int(slots[0]))
        self._unsent.append((ticket, slots))

    def _fail(self, ticket: Ticket, error: LoaderError) -> None:
        self.cancel(ticket)
        ticket.settle(error)
