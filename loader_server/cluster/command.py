"""`loader-server --ray`: joins the cluster, and keeps the directory in step with the actors until a signal."""

import contextlib
import logging
import re
import signal
import socket
import time
from collections.abc import Callable

from loader_protocol.addresses import ENCRYPTED, PLAIN
from loader_protocol.hashing import digest
from loader_protocol.keys import ensure_key, key_path
from loader_server.cluster.choice import Choice, NodeInfo
from loader_server.cluster.directory import Directory, Membership
from loader_server.cluster.modules import Modules
from loader_server.cluster.node import NodeSpec
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.runtime.logs import log

try:
    import ray

    from loader_server.cluster.actors import Actors, ActorState
except ModuleNotFoundError as missing:
    raise ServerError(f"--ray needs Ray ({missing}). Install loader-server with its extra [ray].") from None

_DEFAULT_PORT = 5555
_TICK_SECONDS = 0.5
_CONNECT_SECONDS = 10


def run_cluster(config: Config, cluster: str, label: str | None, on_ready: Callable[[str], None]) -> None:
    settings = config.settings
    choice, modules = Choice.parse(label, settings.workers), Modules.gather(config)
    scheme = PLAIN if (settings.address or "").startswith(PLAIN) else ENCRYPTED
    key = ensure_key(key_path(settings.key_file)) if scheme == ENCRYPTED else None
    with contextlib.ExitStack() as stack:
        _join(cluster)
        stack.callback(ray.shutdown)
        caught: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):  # Only now, since Ray sets a handler of its own.
            signal.signal(number, lambda number, frame: caught.append(number))
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        address = settings.address or f"{scheme}{f'[{host}]' if ':' in host else host}:{_DEFAULT_PORT}"
        # This holds the config's lock, so the actors below never clears up after a command that is still alive.
        directory = stack.enter_context(contextlib.closing(Directory(config, address, key, modules.named)))
        port = int(directory.addresses[-1].rpartition(":")[2]) + 1

        def spec(node_info: NodeInfo) -> NodeSpec:
            return NodeSpec(config, modules, scheme, node_info.host, port, node_info.workers)

        owner = digest(socket.gethostname(), directory.addresses[0])
        actors = stack.enter_context(contextlib.closing(Actors(owner, spec, key)))
        ready = False
        news: set[str] = set()
        while not caught:
            actors.tick(choice.among(ray.nodes()))  # type: ignore[no-untyped-call]
            entries = list(actors.entries.values())
            directory.membership = membership = (
                _membership(entries) if entries else Membership([], [choice.explain_none()])
            )
            if not ready and entries and all(entry.state and entry.state.trouble for entry in entries):
                raise ServerError("\n".join(["No node can serve the config.", *membership.absent]))
            news = _tell(news, {*map(_describe, entries)} or {*membership.absent})
            if membership.members and not ready:
                ready = True
                on_ready(f"loader-server ready at {' and '.join(directory.addresses)}, on Ray at {cluster}")
            time.sleep(_TICK_SECONDS)


def _join(cluster: str) -> None:
    try:
        if found := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", cluster):  # Ray itself would try for many minutes.
            socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
        elif cluster != "auto":
            raise ServerError(f"--ray should be auto, or the HOST:PORT of Ray's head, not {cluster!r}.")
        ray.init(cluster, namespace="loader-server", logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError) as error:
        raise ServerError(
            f"Cannot join the Ray cluster at {cluster}: {str(error).rstrip('.')}. "
            "Run this on a host where `ray start` has been run."
        ) from None


def _membership(entries: list[ActorState]) -> Membership:
    membership = Membership([], [])
    for entry in entries:
        if entry.state and entry.state.report:
            membership.members.append(entry.state.report.addresses[-1])
        else:
            membership.absent.append(_describe(entry))
    return membership


def _describe(entry: ActorState) -> str:
    node = f"Node {entry.node_info.name}"
    if entry.state and (report := entry.state.report):
        datasets = ", ".join(f"{dataset.name} ({dataset.size:,} samples)" for dataset in report.datasets)
        return f"{node} serves at {report.addresses[-1]}: {datasets}; workers: {entry.node_info.workers}."
    return f"{node} cannot serve: {entry.trouble}" if entry.trouble else f"{node} is starting."


def _tell(told: set[str], news: set[str]) -> set[str]:
    for line in sorted(news - told):
        log.info("%s", line)
    return news
