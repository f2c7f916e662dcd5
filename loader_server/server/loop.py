"""The server's loop: one thread that reads messages, drives the dispatcher, and sends replies."""

import dataclasses
import hmac
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

import zmq

from loader_protocol.addresses import ENCRYPTED
from loader_protocol.keys import ensure_key, key_path
from loader_protocol.messages import (
    BEAT_SECONDS,
    MAX_REQUEST_BYTES,
    Batch,
    Beat,
    Bye,
    Cancel,
    Confirm,
    FromClient,
    Hello,
    Message,
    Refusal,
    Request,
    Status,
    Welcome,
)
from loader_protocol.report import DatasetReport, Report, TrainerReport
from loader_protocol.text import suggest
from loader_server.config.model import Config
from loader_server.pipeline.results import Inspected
from loader_server.runtime.logs import log
from loader_server.server.checks import read_request
from loader_server.server.dispatcher import Dispatcher
from loader_server.server.handshakes import Handshakes
from loader_server.server.scheduler import Reply
from loader_server.server.sockets import Peer, Sockets
from loader_server.server.state import Client
from loader_server.workers.launcher import Launcher
from loader_server.workers.pool import worker_count

_WORKERS_PER_IO_THREAD = 4
_WORKERS_PER_LANE = 8
_MAX_LANES = 4
_FIRST_NOTICE_SECONDS = 15.0
_NAME_LENGTH = 200
_PROFILE_CHUNKS = 64
_IDLE_MS = 100
_SENDING_MS = 10
"""ZeroMQ does not say when a frame has left, so the loop looks this often while any is on its way."""


def lane_count(workers: int) -> int:
    return min(_MAX_LANES, math.ceil(workers / _WORKERS_PER_LANE))


class ServerLoop:
    def __init__(
        self, config: Config, local: Path, launcher: Launcher, max_request_bytes: int = MAX_REQUEST_BYTES
    ) -> None:
        settings = config.settings
        workers = worker_count(config)
        encrypted = settings.address is not None and settings.address.startswith(ENCRYPTED)
        key = ensure_key(key_path(settings.key_file)) if encrypted else None
        self._config = config
        self._lanes = lane_count(workers)
        io_threads = 1 + math.ceil(workers / _WORKERS_PER_IO_THREAD)
        self._sockets = Sockets(local, settings.address, key, io_threads, self._dismiss, max_request_bytes)
        self._dispatcher = Dispatcher(config, workers, launcher)
        self.profiles = self._dispatcher.profiles
        self._pool = self._dispatcher.pool
        self._scheduler = self._dispatcher.scheduler
        self._clients: dict[Peer, Client] = {}
        self._peers: dict[Client, Peer] = {}
        self._leaving: dict[Client, deque[tuple[Reply, list[zmq.MessageTracker]]]] = {}
        self._profile_due: dict[Client, int] = {}
        """The count of chunks from which a client's copy of its dataset's profile is too old."""
        self._handshakes = Handshakes(self._pool, self._inspected)
        self._delivered = 0
        self._began = time.monotonic()
        self._ready = False

    def serve(self, stopped: Callable[[], bool], on_ready: Callable[[Report], None]) -> None:
        pool = self._pool
        pool.advance(())
        next_beat = time.monotonic()
        notice = _FIRST_NOTICE_SECONDS
        while True:
            watched = [(each, zmq.POLLIN) for each in self._sockets.sockets] + pool.watched
            ready = dict(zmq.zmq_poll(watched, _SENDING_MS if self._leaving else _IDLE_MS))
            if stopped():  # SLURM and systemd signal the workers too, and those deaths are no news.
                return
            now = time.monotonic()
            pool.advance(ready)
            if pool.lost:
                self._dismiss_clients_of(pool.lost)
            for source in self._sockets.sockets:
                if source in ready:
                    self._sockets.answer(source, self._handle)
            self._collect_sent()
            self._handshakes.hand_out()
            for reply in self._dispatcher.hand_out():
                self._send_reply(reply)
            if not self._ready and len(pool.pids) == pool.balancer.size:
                self._ready = True
                on_ready(self.report())
            if not self._ready and now > self._began + notice:
                log.info("Still building the datasets after %.0f s.", now - self._began)
                notice = 2 * (now - self._began)
            if now >= next_beat:
                next_beat = now + BEAT_SECONDS
                self._beat()
                self._dispatcher.tidy(self._clients.values())

    def close(self, grace: float = 0.0) -> None:
        """Workers that have not ended by themselves within `grace` seconds are killed."""
        self._pool.dismiss(grace)
        self._pool.close()
        self._sockets.close()

    def report(self) -> Report:
        dispatcher = self._dispatcher
        trainers: dict[str, list[Client]] = {}
        for client in self._clients.values():
            trainers.setdefault(client.trainer, []).append(client)
        return Report(
            host=socket.gethostname(),
            uptime=time.monotonic() - self._began,
            ready=self._ready,
            addresses=self._sockets.addresses,
            members=[],
            loaders=self._pool.pids,
            restarts=self._pool.restarts,
            busy=dispatcher.busy,
            cpu=dispatcher.cpu,
            made=dispatcher.made,
            delivered=self._delivered + sum(client.delivered for client in self._clients.values()),
            window_used=self._scheduler.window.used,
            window_limit=self._scheduler.window.limit,
            cache=dataclasses.replace(dispatcher.cache, **self._pool.cache._asdict()),
            datasets=[
                DatasetReport(name, summary.info.size, dispatcher.bad.count(name))
                for name, summary in self._pool.summaries.items()
            ],
            trainers=[_report_trainer(lanes) for lanes in trainers.values()],
            profiles={name: totals.report() for name, totals in dispatcher.profiles.items()},
        )

    def _beat(self) -> None:
        """A send is also the only way to learn that a peer has gone."""
        for peer in list(self._clients):
            self._sockets.send(peer, Beat())

    def _handle(self, peer: Peer, message: FromClient) -> Message | None:
        client = self._clients.get(peer)
        match message:
            case Request() if client:
                wanted = read_request(message, client)
                if isinstance(wanted, Refusal):
                    return wanted
                self._scheduler.request(client, message, *wanted)
            case Confirm(number) if client:
                self._scheduler.confirm(client, number)
            case Cancel(number) if client:
                self._scheduler.cancel(client, number)
            case Request() | Confirm() | Cancel():
                return Refusal("hello", "the server does not know this connection")
            case Hello():
                return self._greet(peer, message)
            case Bye():
                self._dismiss(peer)
            case Status():
                return self.report()
        return None

    def _greet(self, peer: Peer, hello: Hello) -> Message | None:
        self._dismiss(peer)
        if not self._ready:
            return Refusal("wait", "the server is still building its index")
        if refusal := self._refuse_if_full(hello):
            return refusal
        names = list(self._pool.summaries)
        if hello.dataset is None and len(names) > 1:
            return Refusal("dataset", f"The server has several datasets, so name one: {', '.join(names)}.")
        name = names[0] if hello.dataset is None else hello.dataset[:1000]
        if any(not hmac.compare_digest(each.secret, hello.secret) for each in self._pool.summaries.values()):
            return Refusal("dataset", "A DataLoader's server serves only the process that started it.")
        self._sockets.enlarge_buffer(peer)
        if hello.returning:
            return self._admit(peer, hello, name, "")
        if not self._pool.built:
            return Refusal("wait", "the server is building its datasets again")
        return self._handshakes.add(peer, hello, name)

    def _inspected(self, peer: Peer, hello: Hello, name: str, found: Inspected) -> None:
        stale = Refusal("stale", f"{found.edit} Restart the server.") if found.edit else None
        refusal = stale or self._refuse_if_full(hello)
        self._sockets.send(peer, refusal or self._admit(peer, hello, name, found.warning))

    def _admit(self, peer: Peer, hello: Hello, name: str, warning: str) -> Message:
        summaries = self._pool.summaries
        if name not in summaries:
            return Refusal("dataset", f"The server has no dataset {name!r:.100}. {suggest(name, summaries)}")
        if name in self._pool.lost:
            return Refusal("stale", self._pool.lost[name])
        allowance = self._config.settings.client_allowance // self._lanes
        client = self._clients[peer] = Client(hello.trainer[:_NAME_LENGTH], name, summaries[name], allowance)
        self._peers[client] = peer
        variables, workers = self._config.variables.get(name, {}), self._pool.balancer.size
        return Welcome(summaries[name].info, workers, self._lanes, variables=variables, warning=warning)

    def _refuse_if_full(self, hello: Hello) -> Refusal | None:
        most = self._config.settings.max_clients

        def has_room(clients: Collection[Client]) -> bool:
            trainers = {hello.trainer[:_NAME_LENGTH], *(client.trainer for client in clients)}
            return len(trainers) <= most and len(clients) < most * self._lanes

        # A dismissed client counts until its replies have left, since they hold memory.
        if has_room(self._peers.keys() | self._leaving.keys()):
            return None
        self._beat()
        if has_room(self._peers):
            return Refusal(
                "wait", "the server is at max_clients until a trainer that has left is cleared away"
            )
        return Refusal("full", f"The server has {most} trainer(s), the most allowed. Raise max_clients.")

    def _dismiss(self, peer: Peer) -> None:
        self._handshakes.discard(peer)
        if client := self._clients.pop(peer, None):
            del self._peers[client]
            self._profile_due.pop(client, None)
            self._delivered += client.delivered
            self._scheduler.leave(client)

    def _dismiss_clients_of(self, reasons: dict[str, str]) -> None:
        for peer, client in list(self._clients.items()):
            if client.dataset in reasons:
                self._sockets.send(peer, Refusal("stale", reasons[client.dataset]))
                self._dismiss(peer)

    def _send_reply(self, reply: Reply) -> None:
        client = reply.job.client
        peer = self._peers.get(client)
        trackers = self._sockets.send(peer, self._with_profile(reply.message, client)) if peer else []
        self._leaving.setdefault(client, deque()).append((reply, trackers))

    def _with_profile(self, message: Batch | Refusal, client: Client) -> Batch | Refusal:
        totals = self._dispatcher.profiles.get(client.dataset)
        if not totals or not isinstance(message, Batch) or totals.chunks < self._profile_due.get(client, 0):
            return message
        self._profile_due[client] = totals.chunks + 1 + min(totals.chunks // 32, _PROFILE_CHUNKS)
        return dataclasses.replace(message, profile=totals.report())

    def _collect_sent(self) -> None:
        """Return the credit of replies whose frames ZeroMQ has let go of."""
        for client, replies in list(self._leaving.items()):
            while replies and all(tracker.done for tracker in replies[0][1]):
                self._scheduler.sent(replies.popleft()[0])
            if not replies:
                del self._leaving[client]


def _report_trainer(lanes: list[Client]) -> TrainerReport:
    first = lanes[0]
    epoch, position = divmod(first.cursor, first.summary.info.size)
    delivered = sum(lane.delivered for lane in lanes)
    shared = sum(lane.shared for lane in lanes)
    held = sum(lane.held for lane in lanes)
    waited = max(lane.waited for lane in lanes)
    return TrainerReport(first.trainer, first.dataset, epoch, position, delivered, shared, waited, held)
