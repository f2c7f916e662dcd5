"""`loader-server prepare`."""

import time
from collections import Counter
from contextlib import closing

import click

from loader_server.cli.options import chosen, config_option, datasets_argument, workers_option
from loader_server.cli.prepare.filling import fill
from loader_server.cli.terminal import progress, say
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.results import Failure
from loader_server.workers.executor import Executor

_BAD_SHOWN = 10


@click.command("prepare")
@datasets_argument
@config_option
@workers_option
def command(names: tuple[str, ...], path: str, workers: str | None) -> None:
    """Fill the disk cache, so that the first epoch decodes nothing.

    Decoded pixels are kept under cache.dir, as far as cache.disk allows. Your files are not changed. Stop it at
    any time: the next run goes on from there. A server may run meanwhile.
    """
    config = read_config(path, workers=workers)
    datasets, folder = chosen(config, names), config.settings.cache.dir
    if folder is None:
        raise ServerError(
            f"{config.path} names no folder for the disk cache. Add `cache: {{dir: FOLDER}}`, or set "
            "LOADER_SERVER_CACHE_DIR, on a fast local disk."
        )
    if not config.settings.cache.disk:
        raise ServerError(f"{config.path} turns the disk cache off. Remove `disk: 0`.")
    began = time.time()
    with closing(Executor(config, datasets, disk=True)) as executor:
        try:
            prepared = [_prepare(executor, name, folder, began) for name in datasets]
        except KeyboardInterrupt:
            say("Stopped. Run the same command to go on from here.", err=True)
            raise
    if not any(prepared):
        raise ServerError("There is nothing to prepare: these datasets give the cache no image.")


def _prepare(executor: Executor, name: str, folder: str, began: float) -> bool:
    """Whether the dataset has images that the cache can take."""
    counts, bad = Counter[str](), {}
    with progress(name, executor.size(name)) as advance:
        for index, result in executor.map(name, fill, began, until=lambda: counts["refused"]):
            outcomes, problem = (Counter[str](), result) if isinstance(result, Failure) else result
            if isinstance(problem, OSError):
                raise ServerError(
                    f"Cannot add to the disk cache in {folder}: {problem.strerror}. Put that right or move "
                    "cache.dir, then run prepare again; what is there so far is kept."
                )
            if problem:
                bad[index] = problem.message
            counts.update(outcomes)
            advance()
    say(f"{name}: {counts['added']:,} added, {counts['kept']:,} already there.")
    if counts["refused"]:
        say("  The cache is full, so the rest will be decoded. Raise cache.disk, make room, or Resize first.")
    if bad:
        say(f"  {len(bad):,} cannot be read. `loader-server check` lists them all.")
        for index in sorted(bad)[:_BAD_SHOWN]:
            say(f"    {bad[index]}")
    return bool(counts.total() or bad)
