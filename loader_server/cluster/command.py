"""`loader-server --ray`: joins the cluster, and keeps the directory in step with the actors until a signal."""

import contextlib
import logging
import re
import socket
import time
from collections.abc import Callable

from loader_protocol.addresses import ENCRYPTED, PLAIN
from loader_protocol.hashing import digest
from loader_protocol.keys import ensure_key, key_path
from loader_server.cluster.directory import Directory, Membership
from loader_server.cluster.modules import Modules
from loader_server.cluster.node import NodeSpec
from loader_server.cluster.selector import NodeInfo, NodeSelector
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.runtime.logs import log
from loader_server.runtime.subprocesses import catch_stop_signals

try:
    import ray

    from loader_server.cluster.actors import ActorHandle, Actors
except ModuleNotFoundError as missing:
    raise ServerError(f"--ray needs Ray ({missing}). Install loader-server with its extra [ray].") from None

_DEFAULT_PORT = 5555
_TICK_SECONDS = 0.5
_CONNECT_SECONDS = 10


def run_cluster(config: Config, cluster: str, label: str | None, on_ready: Callable[[str], None]) -> None:
    settings = config.settings
    selector, modules = NodeSelector.parse(label, settings.workers), Modules.gather(config)
    scheme = PLAIN if (settings.address or "").startswith(PLAIN) else ENCRYPTED
    key = ensure_key(key_path(settings.key_file)) if scheme == ENCRYPTED else None
    with contextlib.ExitStack() as stack:
        _join(cluster)
        stack.callback(ray.shutdown)
        caught = catch_stop_signals()  # Only after joining, since Ray sets a handler of its own.
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        address = settings.address or f"{scheme}{f'[{host}]' if ':' in host else host}:{_DEFAULT_PORT}"
        # This holds the config's lock, so `Actors` never clears up after a command that is still alive.
        directory = stack.enter_context(contextlib.closing(Directory(config, address, key, modules.named)))
        port = int(directory.addresses[-1].rpartition(":")[2]) + 1

        def spec(node: NodeInfo) -> NodeSpec:
            return NodeSpec(config, modules, scheme, node.host, port, node.workers)

        owner = digest(socket.gethostname(), directory.addresses[0])
        actors = stack.enter_context(contextlib.closing(Actors(owner, spec, key)))
        ready = False
        logged: set[str] = set()
        while not caught:
            actors.tick(selector.among(ray.nodes()))  # type: ignore[no-untyped-call]
            handles = list(actors.handles.values())
            membership = _membership(handles) if handles else Membership([], [selector.explain_none()])
            directory.membership = membership
            if not ready and handles and all(handle.state and handle.state.trouble for handle in handles):
                raise ServerError("\n".join(["No node can serve the config.", *membership.absent]))
            lines = set(map(_describe, handles)) or set(membership.absent)
            for line in sorted(lines - logged):
                log.info("%s", line)
            logged = lines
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


def _membership(handles: list[ActorHandle]) -> Membership:
    membership = Membership([], [])
    for handle in handles:
        if handle.state and handle.state.report:
            membership.members.append(handle.state.report.addresses[-1])
        else:
            membership.absent.append(_describe(handle))
    return membership


def _describe(handle: ActorHandle) -> str:
    node = f"Node {handle.node.name}"
    if handle.state and (report := handle.state.report):
        datasets = ", ".join(f"{dataset.name} ({dataset.size:,} samples)" for dataset in report.datasets)
        return f"{node} serves at {report.addresses[-1]}: {datasets}; workers: {handle.node.workers}."
    return f"{node} cannot serve: {handle.trouble}" if handle.trouble else f"{node} is starting."
