"""`loader-server cache`."""

import json
import os
import time
from pathlib import Path

import click
from rich.filesize import decimal

from loader_server.cache.disk.folder import Folder
from loader_server.cache.disk.space import Ledger
from loader_server.cli.options import config_option
from loader_server.cli.terminal import say
from loader_server.config.model import CacheConfig
from loader_server.config.reader import read_config
from loader_server.errors import ServerError

_LOCK_SECONDS = 30


@click.command("cache")
@config_option
@click.option("--dir", "cache_dir", metavar="FOLDER", help="The folder. [default: the config's cache.dir]")
@click.option("--clear", is_flag=True, help="Remove the decoded pixels. Servers may run meanwhile.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(path: str, cache_dir: str | None, clear: bool, as_json: bool) -> None:
    """Show what the disk cache holds, or clear it."""
    config = _section(path, cache_dir)
    if config.dir is None:
        raise ServerError(
            "There is no disk cache. Give --dir, set LOADER_SERVER_CACHE_DIR, or add `cache: {dir: FOLDER}` to "
            f"{path}."
        )
    folder, ledger, limit, cleared = Folder(Path(config.dir)), Ledger(), None, 0
    try:
        if clear:
            folder.remove_tile_store()
        if os.path.lexists(folder.path):
            if clear:
                with folder.locked(_LOCK_SECONDS) as ledger:
                    cleared = ledger.used
                    ledger.segments.clear()
            ledger = folder.ledger()
            limit = folder.limit(config.disk, ledger.used)
    except OSError as error:
        raise ServerError(f"Cannot use the disk cache in {folder.path}: {error.strerror}.") from None
    used_at = max((segment.used_at for segment in ledger.segments.values()), default=None)
    indexes = sum(file.stat().st_size for file in Path(config.dir).glob("indexes-*/*/*"))
    if as_json:
        held = {"bytes": ledger.used, "limit": limit, "entries": ledger.entries, "last_used": used_at}
        click.echo(json.dumps({"dir": config.dir, **held, "index_bytes": indexes, "cleared_bytes": cleared}))
        return
    if clear:
        say(f"Removed {decimal(cleared)}.")
    if used_at is None or limit is None:
        say(f"{config.dir} holds no pixels.")
    else:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(used_at))
        say(f"{config.dir} holds {decimal(ledger.used)} of at most {decimal(limit)}.")
        say(f"  {ledger.entries:,} entries, last used {when}.")
    if indexes:
        say(f"  Indexes and flat copies take {decimal(indexes)}. Delete indexes-* while no server runs.")


def _section(path: str, cache_dir: str | None) -> CacheConfig:
    """A config that was not named need not exist, since the variable may name the folder."""
    named = click.get_current_context().get_parameter_source("path") != click.core.ParameterSource.DEFAULT
    if named or (not cache_dir and os.path.exists(path)):
        section = read_config(path).settings.cache
        return CacheConfig(dir=cache_dir, disk=section.disk) if cache_dir else section
    return CacheConfig(dir=cache_dir or None)
