"""`loader-server prepare`."""

import click

from loader_server.cli.options import chosen, config_option, datasets_argument, workers_option
from loader_server.cli.prepare.tiling import Tally, tilings
from loader_server.cli.terminal import progress, say
from loader_server.config.reader import read_config
from loader_server.errors import ServerError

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
    tiling = None
    for tiling in tilings(config, chosen(config, names)):
        try:
            with progress(tiling.name, tiling.size) as advance:
                tally = tiling.run(advance)
        except KeyboardInterrupt:
            say("Stopped. Run the same command to go on from here.", err=True)
            raise
        _report(tiling.name, tally)
    if tiling is None:
        raise ServerError("There is nothing to prepare: these datasets decode their own images.")


def _report(name: str, tally: Tally) -> None:
    counts = tally.outcomes
    say(f"{name}: {counts['added']:,} added, {counts['kept']:,} already there.")
    if counts["declined"]:
        say(f"  {counts['declined']:,} will be read the ordinary way (not JPEG, CMYK, or damaged).")
    if tally.bad:
        say(f"  {len(tally.bad):,} cannot be read. `loader-server check` lists them all.")
        for index in sorted(tally.bad)[:_BAD_SHOWN]:
            say(f"    {tally.bad[index]}")
