"""`loader-server init`."""

import os
import shlex
from pathlib import Path

import click

from loader_server.cli.init.draft import draft
from loader_server.cli.init.survey import SHARDED, survey
from loader_server.cli.terminal import say
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.registry import DatasetRegistry


@click.command("init")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option(
    "--config", "-c", "path", type=Path, metavar="FILE", default="data.yaml", show_default=True,
    help="The file to write. It must not exist.",
)  # fmt: skip
def command(folder: Path, path: Path) -> None:
    """Write a config for the data in FOLDER.

    It recognises class folders, train, val and test splits, images with masks, COCO JSON, CSV lists, tar
    shards and parquet files. It overwrites nothing.
    """
    if os.path.lexists(path):
        raise ServerError(f"{path} exists already. Remove it, or name another file with --config.")
    sources = survey(folder)
    text = draft(sources, path.resolve())
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ServerError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")
    try:
        registry = DatasetRegistry(read_config(path))
        for name, section in sources.items():
            # To count the samples in shards, all of them would have to be read.
            say(f"  {name}: {section['type']}{'' if section['type'] in SHARDED else _counts(registry, name)}")
    except ServerError as error:
        raise ServerError(f"{path} needs an edit before it works. {error}") from None
    option = f"--config {shlex.quote(str(path))}"
    say(f"\nNext:\n  loader-server preview {option}\n  loader-server run {option} -- python train.py")
    say("\nIn train.py:\n  from loader_client import RemoteDataset")
    say(f"  batches = RemoteDataset({str(path)!r}, {next(iter(sources))!r}, batch_size=64, shuffle=True)")


def _counts(registry: DatasetRegistry, name: str) -> str:
    source = registry.source(name)
    return f", {source.size:,} samples" + (f", {len(source.classes):,} classes" if source.classes else "")
