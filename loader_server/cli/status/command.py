"""`loader-server status`."""

import contextlib
import dataclasses
import json
import signal
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live

from loader_protocol.addresses import ENCRYPTED, LOCAL, PLAIN
from loader_server.cli.options import config_option
from loader_server.cli.status.poll import Poll, local_servers, poll
from loader_server.cli.status.prometheus import serve_metrics
from loader_server.cli.status.reading import read
from loader_server.cli.status.verdict import judge
from loader_server.cli.status.view import render
from loader_server.cli.terminal import say
from loader_server.config.reader import read_config
from loader_server.errors import ServerError

_LIVE_READINGS = 3
"""The live view averages over this many intervals, so that its verdict does not flicker."""


@click.command("status")
@config_option
@click.option("--address", "addresses", multiple=True, metavar="ADDRESS", help="Ask this server. Repeatable.")
@click.option("--key-file", metavar="FILE", help="The key for tcp:// addresses, if not the usual one.")
@click.option("--json", "as_json", is_flag=True, help="Print one reading as JSON, and exit.")
@click.option("--once", is_flag=True, help="Print one reading, and exit, as when the output is no terminal.")
@click.option(
    "--interval", type=click.FloatRange(0.05, 3600), default=2.0, metavar="SECONDS", show_default=True,
    help="The time over which rates are measured.",
)  # fmt: skip
@click.option(
    "--prometheus", metavar="[HOST:]PORT", help="Serve metrics instead. HOST is 127.0.0.1 if left out."
)
def command(
    path: str,
    addresses: tuple[str, ...],
    key_file: str | None,
    as_json: bool,
    once: bool,
    interval: float,
    prometheus: str | None,
) -> None:
    """Watch a running server, and see what limits it.

    Shows each trainer's images/s, time spent waiting and share of reused work; the workers, caches and bad
    samples; and a verdict. Ctrl-C ends it. The exit code is 1 if no server answers.
    """
    if not all(address.startswith((LOCAL, ENCRYPTED, PLAIN)) for address in addresses):
        raise click.UsageError("--address must look like tcp://HOST:PORT or ipc://PATH.")
    if not addresses and not key_file:
        with contextlib.suppress(ServerError):  # The file may have changed since the server read it.
            key_file = read_config(path).settings.key_file

    def ask() -> Poll:
        try:  # Looked for each time, since a server that `run` starts anew has a new address.
            return poll(list(addresses) or local_servers(Path(path).expanduser()), key_file)
        except ServerError as error:
            return Poll(silent={path: str(error)})

    if prometheus is not None:
        say(f"Serving metrics at {serve_metrics(prometheus, ask)}")
        while True:
            signal.pause()
    first, console = ask(), Console(emoji=False)
    if not first.reports and not first.absent:
        raise ServerError(" ".join(first.silent.values()))
    if console.is_terminal and not (as_json or once):
        _watch(console, first, ask, interval)
        return
    time.sleep(interval)
    reading = read(first, ask())
    if as_json:
        verdict = dataclasses.asdict(judge(reading))
        click.echo(json.dumps({"verdict": verdict, **dataclasses.asdict(reading)}, indent=2))
    else:
        console.print(render(reading, judge(reading)))


def _watch(console: Console, first: Poll, ask: Callable[[], Poll], interval: float) -> None:
    polls = deque([first], maxlen=_LIVE_READINGS + 1)
    with (
        Live("Measuring...", console=console, auto_refresh=False) as live,
        contextlib.suppress(KeyboardInterrupt),
    ):
        live.refresh()
        while True:
            time.sleep(interval)
            polls.append(ask())
            reading = read(polls[0], polls[-1])
            live.update(render(reading, judge(reading)), refresh=True)
