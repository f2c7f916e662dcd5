"""Output for people. Names from the user's files are shown as text, never as markup or control codes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from loader_protocol.text import printable

_REFRESH_SECONDS = 0.1
_LOG_SECONDS = 30


def say(text: str = "", err: bool = False) -> None:
    click.echo(printable(text), err=err)


def bars(note: str = "") -> Progress:
    """On standard error. It has no thread and replaces no stream, so it is safe to fork under it."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn(note, markup=False),
        console=Console(stderr=True, emoji=False),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each item. A log file gets a line now and then in place of the bar."""
    with bars() as display:
        task, done, shown = display.add_task(printable(label), total=total), 0, time.monotonic()
        live = display.console.is_terminal

        def advance() -> None:
            nonlocal done, shown
            done += 1
            if done == total or time.monotonic() - shown > (_REFRESH_SECONDS if live else _LOG_SECONDS):
                display.update(task, completed=done, refresh=True)
                shown = time.monotonic()
                if not live and done < total:
                    say(f"{label}: {done:,} of {total:,}", err=True)

        yield advance
