"""`loader-server --ray`: joins the cluster, and keeps the directory in step with the crew until a signal."""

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
from loader_server.cluster.choice import Choice, Place
from loader_server.cluster.directory import Directory, Roll
from loader_server.cluster.modules import Modules
from loader_server.cluster.node import Orders
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.logs import log

try:
    import ray

    from loader_server.cluster.crew import Crew, Post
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
        # This holds the config's lock, so the crew below never clears up after a command that is still alive.
        directory = stack.enter_context(contextlib.closing(Directory(config, address, key, modules.named)))
        port = int(directory.addresses[-1].rpartition(":")[2]) + 1

        def orders(place: Place) -> Orders:
            return Orders(config, modules, scheme, place.host, port, place.loaders)

        owner = digest(socket.gethostname(), directory.addresses[0])
        crew = stack.enter_context(contextlib.closing(Crew(owner, orders, key)))
        ready = False
        news: set[str] = set()
        while not caught:
            crew.tick(choice.among(ray.nodes()))  # type: ignore[no-untyped-call]
            posts = list(crew.posts.values())
            directory.roll = roll = _call_roll(posts) if posts else Roll([], [choice.explain_none()])
            if not ready and posts and all(post.state and post.state.trouble for post in posts):
                raise ServerError("\n".join(["No node can serve the config.", *roll.absent]))
            news = _tell(news, {*map(_describe, posts)} or {*roll.absent})
            if roll.members and not ready:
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


def _call_roll(posts: list[Post]) -> Roll:
    roll = Roll([], [])
    for post in posts:
        if post.state and post.state.report:
            roll.members.append(post.state.report.addresses[-1])
        else:
            roll.absent.append(_describe(post))
    return roll


def _describe(post: Post) -> str:
    node = f"Node {post.place.name}"
    if post.state and (report := post.state.report):
        datasets = ", ".join(f"{dataset.name} ({dataset.size:,} samples)" for dataset in report.datasets)
        return f"{node} serves at {report.addresses[-1]}: {datasets}; loaders: {post.place.loaders}."
    return f"{node} cannot serve: {post.trouble}" if post.trouble else f"{node} is starting."


def _tell(told: set[str], news: set[str]) -> set[str]:
    for line in sorted(news - told):
        log.info("%s", line)
    return news
