"""The links to all servers of a dataset: who is up, and whether they agree."""

import logging

import zmq

from loader_client.errors import LoaderError
from loader_client.receive.link import Link
from loader_client.receive.target import Target
from loader_protocol.addresses import ENCRYPTED, PLAIN
from loader_protocol.messages import Hello, Refusal, Welcome
from loader_protocol.text import printable

log = logging.getLogger("loader_client")

MAX_LANES = 8
_GATHER_SECONDS = 1.0
"""How long a new trainer waits for the other servers once the first has answered."""
_SHUN_SECONDS = 30.0


class ServerSet:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], target: Target, trainer: str) -> None:
        self._context = context
        self._target = target
        self._trainer = trainer
        self._lanes = {address: [self._link(address)] for address in (*target.addresses, *target.members)}
        self._listed: dict[str, list[str]] = {}
        self._first_welcome: float | None = None
        self.started = False
        """Whether enough servers have answered to begin."""

    @property
    def links(self) -> list[Link]:
        return [link for lanes in self._lanes.values() for link in lanes]

    def serving(self) -> dict[str, list[Link]]:
        """The links that take requests, by address."""
        serving: dict[str, list[Link]] = {}
        for link in self.links:
            if link.welcome and link.welcome.dataset:
                serving.setdefault(link.address, []).append(link)
        return serving

    def trouble(self) -> str:
        """Why no server takes requests, or nothing if one does."""
        if self.serving():
            return ""
        return "; ".join(f"{address}: {lanes[0].trouble}" for address, lanes in self._lanes.items())

    def tick(self, now: float) -> None:
        info = self._target.info
        hello = Hello(info.name if info else self._target.name, self._trainer, returning=info is not None)
        for link in self.links:
            if link.rejected and not self.started and link.address in self._target.addresses:
                raise LoaderError(f"Cannot connect to {link.address}: {link.trouble}.")
            link.tick(now, hello)
        if not self.started and self._first_welcome is not None:
            everyone = all(lanes[0].welcome for lanes in self._lanes.values())
            self.started = everyone or now > self._first_welcome + _GATHER_SECONDS

    def welcomed(self, link: Link, welcome: Welcome, now: float) -> None:
        if welcome.dataset:
            self._target.check_variables(welcome.variables)
            self._target.check_info(link.address, welcome.dataset)
            if welcome.warning and not self._first_welcome:
                log.warning("%s", printable(welcome.warning))
            self._first_welcome = self._first_welcome or now
        link.welcome, link.trouble = welcome, "it lists no members yet"
        lanes = self._lanes[link.address]
        # One at a time: ZeroMQ gives connections that arrive together to the same one of the server's threads.
        if len(lanes) < min(welcome.lanes, MAX_LANES):
            lanes.append(self._link(link.address))
        self.learn(link, welcome.members)

    def learn(self, link: Link, members: list[str]) -> None:
        """Follow a server's list of members. An encrypted one can never point at a plain one."""
        schemes = (ENCRYPTED,) if link.address.startswith(ENCRYPTED) else (ENCRYPTED, PLAIN)
        if not (members := [address for address in members if address.startswith(schemes)]):
            return
        self._listed[link.address] = members
        listed = dict.fromkeys(address for members in self._listed.values() for address in members)
        for address in listed.keys() - self._lanes.keys():
            self._lanes[address] = [self._link(address)]
        # A server that is no longer listed stays for as long as it answers: the list may be the one at fault.
        for address in self._lanes.keys() - {*listed, *self._target.addresses}:
            if not any(lane.welcome for lane in self._lanes[address]):
                for lane in self._lanes.pop(address):
                    lane.close()
        self._target.members = [address for address in self._lanes if address not in self._target.addresses]

    def refused(self, link: Link, refusal: Refusal, now: float) -> None:
        if refusal.code in ("wait", "hello") or (refusal.code == "full" and self._first_welcome):
            link.rest(now, refusal.message)
        else:
            raise LoaderError(refusal.message)

    def shun(self, link: Link, error: LoaderError, now: float) -> None:
        """Do without a server that turns out to be unfit in mid-run, if there are others."""
        if not self.started or not self.serving().keys() - {link.address}:
            raise error
        if link.trouble != str(error):
            log.warning("%s Going on without that server.", error)
        link.rest(now, str(error), _SHUN_SECONDS)

    def close(self) -> None:
        for link in self.links:
            link.close()

    def _link(self, address: str) -> Link:
        return Link(self._context, address, self._target.key_file)
