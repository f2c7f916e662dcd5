"""Runs a server in this process until a signal, or its owner's death, stops it."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from loader_protocol.addresses import AccessError, local_socket
from loader_protocol.report import Report
from loader_server.config.model import Config
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import catch_stop_signals
from loader_server.server.loop import ServerLoop
from loader_server.workers.launcher import Launcher


def run_server(
    config: Config,
    on_ready: Callable[[Report], None],
    socket_dir: Path | None = None,
    owner: int | None = None,
    launcher: Launcher | None = None,
) -> None:
    caught = catch_stop_signals()
    try:
        loop = ServerLoop(
            config, local_socket(config.path or config.base, socket_dir), launcher or Launcher()
        )
    except AccessError as error:
        raise ServerError(str(error)) from None
    with contextlib.closing(loop):
        loop.serve(lambda: bool(caught) or (owner is not None and os.getppid() != owner), on_ready)


def ready_line(report: Report) -> str:
    datasets = ", ".join(f"{dataset.name} ({dataset.size:,} samples)" for dataset in report.datasets)
    workers = f"{len(report.loaders)} worker{'s' * (len(report.loaders) != 1)}"
    return f"loader-server ready at {' and '.join(report.addresses)}: {datasets}; {workers}"
