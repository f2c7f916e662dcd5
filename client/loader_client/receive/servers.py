"""The links to all servers of a dataset: who is up, and whether they agree."""

import functools
import logging

import zmq

from loader_client.errors import LoaderError
from loader_client.receive.link import Link
from loader_client.receive.spread import Lane
from loader_client.receive.target import Target
from loader_protocol.addresses import ENCRYPTED, PLAIN
from loader_protocol.messages import Hello, Refusal, Welcome
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

MAX_LANES = 8
_GATHER_SECONDS = 1.0
"""How long a new trainer waits for the other servers once the first has answered."""
_EXCLUDE_SECONDS = 30.0
_REJECTIONS = 5
"""A server that dies during the handshake looks like one that rejects the key, but not this often."""


class ServerSet:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], target: Target, trainer: str) -> None:
        self._new_link = functools.partial(Link, context, key_file=target.key_file)
        self._target = target
        self._trainer = trainer
        self._links = {address: [self._new_link(address)] for address in (*target.addresses, *target.members)}
        self._listed: dict[str, list[str]] = {}
        self._first_welcome: float | None = None
        self.started = False
        """Whether enough servers have answered to begin."""

    @property
    def links(self) -> list[Link]:
        return [link for links in self._links.values() for link in links]

    def serving(self) -> dict[Lane, Link]:
        """The links that take requests."""
        return {link.lane: link for link in self.links if link.lane}

    def trouble(self) -> str:
        """Why no server takes requests, or nothing if one does."""
        if self.serving():
            return ""
        return "; ".join(f"{address}: {links[0].trouble}" for address, links in self._links.items())

    def tick(self, now: float) -> None:
        info = self._target.info
        hello = Hello(info.name if info else self._target.name, self._trainer, returning=info is not None)
        for link in self.links:
            if link.rejections >= _REJECTIONS and not self.started and link.address in self._target.addresses:
                raise LoaderError(f"Cannot connect to {link.address}: {link.trouble}.")
            link.tick(now, hello)
        if not self.started and self._first_welcome is not None:
            everyone = all(links[0].welcomed for links in self._links.values())
            self.started = everyone or now > self._first_welcome + _GATHER_SECONDS

    def welcomed(self, link: Link, welcome: Welcome, now: float) -> None:
        if welcome.dataset:
            self._target.check_variables(welcome.variables)
            self._target.check_info(link.address, welcome.dataset)
            if welcome.warning and not self._first_welcome:
                log.warning("%s", printable(welcome.warning))
            self._first_welcome = self._first_welcome or now
            link.lane = Lane(link.address, welcome.dataset, weight=max(1, welcome.loaders))
        link.welcomed, link.trouble = True, "it lists no members yet"
        links = self._links[link.address]
        # One at a time: ZeroMQ gives connections that arrive together to the same one of the server's threads.
        if len(links) < min(welcome.lanes, MAX_LANES):
            links.append(self._new_link(link.address))
        self.follow_members(link, welcome.members)

    def follow_members(self, link: Link, members: list[str]) -> None:
        """Follow a server's list of members. An encrypted one can never point at a plain one."""
        schemes = (ENCRYPTED,) if link.address.startswith(ENCRYPTED) else (ENCRYPTED, PLAIN)
        if not (members := [address for address in members if address.startswith(schemes)]):
            return
        self._listed[link.address] = members
        listed = dict.fromkeys(address for members in self._listed.values() for address in members)
        for address in listed.keys() - self._links.keys():
            self._links[address] = [self._new_link(address)]
        # A server that is no longer listed stays for as long as it answers: the list may be the one at fault.
        for address in self._links.keys() - {*listed, *self._target.addresses}:
            if not any(unlisted.welcomed for unlisted in self._links[address]):
                for unlisted in self._links.pop(address):
                    unlisted.close()
        self._target.members = [address for address in self._links if address not in self._target.addresses]

    def refused(self, link: Link, refusal: Refusal, now: float) -> None:
        if refusal.code in ("wait", "hello") or (refusal.code == "full" and self._first_welcome):
            link.reconnect_later(now, refusal.message)
        else:
            raise LoaderError(refusal.message)

    def exclude(self, link: Link, error: LoaderError, now: float) -> None:
        """Do without a server that turns out to be unfit in mid-run, if there are others."""
        if not self.started or all(lane.address == link.address for lane in self.serving()):
            raise error
        if link.trouble != str(error):
            log.warning("%s Going on without that server.", error)
        link.reconnect_later(now, str(error), _EXCLUDE_SECONDS)

    def close(self) -> None:
        for link in self.links:
            link.close()
