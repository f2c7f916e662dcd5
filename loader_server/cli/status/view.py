"""A reading, laid out for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from loader_protocol.report import describe_profile
from loader_protocol.text import printable
from loader_server.cli.status.reading import Reading, ServerReading, TrainerReading
from loader_server.cli.status.verdict import Verdict

_COLOURS = {"starting": "blue", "idle": "blue", "trainer": "green"}


def render(reading: Reading, verdict: Verdict) -> Group:
    """The verdict comes first, since a small terminal cuts off the end."""
    colour = _COLOURS.get(verdict.bottleneck, "yellow")
    words = Text.assemble((printable(verdict.finding), "bold"), "\n", printable(verdict.advice))
    parts: list[RenderableType] = [Panel(words, border_style=colour)]
    parts += [Text(printable(problem), "red") for problem in reading.problems]
    for server in reading.servers:
        place = f" on {server.host}" if len(reading.servers) > 1 else ""
        for profile in server.profiles:
            parts.append(
                Text(
                    printable(f"{profile.dataset}{place}: {describe_profile(profile.sped_up, profile.time)}")
                )
            )
    if reading.trainers:
        headings: Sequence[str] = ("Trainer", "Dataset", "Epoch", "Sample", "Images/s", "Waiting", "Reused")
        parts.append(_table(headings, map(_trainer, reading.trainers), words=2))
    if reading.servers:
        headings = ("Server", "Up", "Workers", "Busy", "Restarts", "Made/s", "Sent/s")
        parts.append(_table(headings, map(_work, reading.servers)))
        headings = ("Server", "Memory cache", "Hits", "Disk cache", "Hits", "Window")
        parts.append(_table(headings, map(_caches, reading.servers)))
    datasets = [dataset for server in reading.servers for dataset in server.datasets]
    if sizes := {dataset.name: dataset.size for dataset in datasets}:
        bad = {name: sum(dataset.bad for dataset in datasets if dataset.name == name) for name in sizes}
        rows = ((name, f"{size:,}", f"{bad[name]:,}") for name, size in sizes.items())
        parts.append(_table(("Dataset", "Samples", "Bad"), rows))
    return Group(*parts)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> Group:
    """The first `words` columns hold words, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold cyan", border_style="bright_black")
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return Group("", table)


def _trainer(trainer: TrainerReading) -> Sequence[str]:
    place = (trainer.name, trainer.dataset, str(trainer.epoch), f"{trainer.position:,}")
    return (*place, f"{trainer.images_per_second:,.0f}", _percent(trainer.waiting), _percent(trainer.reused))


def _work(server: ServerReading) -> Sequence[str]:
    up = str(timedelta(seconds=int(server.uptime))) if server.ready else "starting"
    rates = (f"{server.made_per_second:,.0f}", f"{server.images_per_second:,.0f}")
    return (server.host, up, str(server.loaders), _percent(server.loader_use), str(server.restarts), *rates)


def _caches(server: ServerReading) -> Sequence[str]:
    memory = _fill(server.cache_bytes, server.cache_limit)
    disk = _fill(server.disk_bytes, server.disk_limit)
    window = _fill(server.window_bytes, server.window_limit)
    return (server.host, memory, _percent(server.cache_hits), disk, _percent(server.disk_hits), window)


def _fill(used: int, limit: int) -> str:
    return f"{decimal(used) if used else 0} of {decimal(limit)}" if limit else "off"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
