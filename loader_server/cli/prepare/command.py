"""`loader-server prepare`."""

from collections import Counter
from contextlib import closing

import click

from loader_server.cli.options import chosen, config_option, datasets_argument, workers_option
from loader_server.cli.prepare.tiling import Outcome, store_access, store_sample
from loader_server.cli.terminal import progress, say
from loader_server.config.reader import read_config
from loader_server.decode import libjpeg
from loader_server.errors import ServerError
from loader_server.pipeline.results import Failure
from loader_server.workers.executor import Executor

_BAD_SHOWN = 10


@click.command("prepare")
@datasets_argument
@config_option
@workers_option
def command(names: tuple[str, ...], path: str, workers: str | None) -> None:
    """Fill the tile store, for fast crops from disk.

    Each JPEG is rewritten under cache.dir, without loss, so that a crop decodes only its own part. Your files
    are not changed. Stop it at any time: the next run goes on from there. A server may run meanwhile.
    """
    config = read_config(path, workers=workers)
    datasets, folder = chosen(config, names), config.settings.cache.dir
    if folder is None:
        raise ServerError(
            f"{config.path} names no folder for the tile store. Add `cache: {{dir: FOLDER}}`, on a fast disk "
            "with about as much room as the JPEGs take."
        )
    if not libjpeg.AVAILABLE:
        raise ServerError(
            "The tile store needs the libjpeg-turbo in Pillow's wheel. Install Pillow with pip."
        )
    prepared = []
    with closing(Executor(config, datasets)) as executor:
        for name in datasets:
            source, access = config.settings.datasets[name].source, executor.call(name, store_access)
            if access == "read-only":
                raise ServerError(f"The tile store in {folder} is read-only for this user.")
            if access == "writable" and source not in prepared:
                prepared.append(source)
                try:
                    _prepare(executor, name, folder)
                except KeyboardInterrupt:
                    say("Stopped. Run the same command to go on from here.", err=True)
                    raise
    if not prepared:
        raise ServerError("There is nothing to prepare: these datasets decode their own images.")


def _prepare(executor: Executor, name: str, folder: str) -> None:
    counts, bad = Counter[Outcome](), {}
    with progress(name, executor.size(name)) as advance:
        for index, result in executor.map(name, store_sample):
            if isinstance(result, OSError):
                raise ServerError(
                    f"Cannot add to the tile store in {folder}: {result.strerror}. It takes about as much room "
                    "as the JPEGs. Make room or move cache.dir, then run prepare again; what is stored so far "
                    "is kept."
                )
            if isinstance(result, Failure):
                bad[index] = result.message
            else:
                counts[result] += 1
            advance()
    say(f"{name}: {counts['added']:,} added, {counts['kept']:,} already there.")
    if counts["declined"]:
        say(f"  {counts['declined']:,} will be read the ordinary way (not JPEG, CMYK, or damaged).")
    if bad:
        say(f"  {len(bad):,} cannot be read. `loader-server check` lists them all.")
        for index in sorted(bad)[:_BAD_SHOWN]:
            say(f"    {bad[index]}")
