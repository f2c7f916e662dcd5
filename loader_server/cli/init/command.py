"""`loader-server init`."""

import json
import os
import shlex
from pathlib import Path

import click

from loader_server.cli.init.draft import draft
from loader_server.cli.init.inventory import Inventory, extension, grouped
from loader_server.cli.init.survey import survey
from loader_server.cli.init.trial import try_out
from loader_server.cli.terminal import say
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess

_NAMED = 3
_MOST_KINDS = 20


@click.command("init")
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--config", "-c", "path", type=Path, metavar="FILE", default="data.yaml", show_default=True,
    help="The file to write. It must not exist.",
)  # fmt: skip
@click.option(
    "--skip", "skipped", multiple=True, metavar="PATTERN",
    help="Files or folders in FOLDER that you do not need, such as '*.xml'. It may be repeated.",
)  # fmt: skip
def command(folder: Path, path: Path, skipped: tuple[str, ...]) -> None:
    """Write a config for the data in FOLDER, or in an archive.

    It recognises class folders, splits, masks, COCO and YOLO boxes, tables of labels, captions, tar shards and
    parquet files. If it cannot place a file, it names it and writes nothing. It overwrites nothing.
    """
    if os.path.lexists(path):
        raise ServerError(f"{path} exists already. Name another file with --config.")
    inventory = survey(folder, skipped)
    if inventory.unplaced and (inventory.datasets or inventory.by_stem or any(inventory.unplaced.values())):
        _refuse(inventory)
    if not inventory.datasets:
        others = f", only {_examples(list(inventory.unplaced))}" if inventory.unplaced else ""
        raise ServerError(
            f"Found no images, tar shards or parquet files in {folder}{others}. "
            "For data of another kind, see docs/python-source.md."
        )
    written: list[Path] = []
    try:
        lines = _write_all(inventory, path.resolve(), written)
    except BaseException:
        for each in written:
            each.unlink()
        raise
    say(f"Wrote {', '.join(str(path.with_name(each.name)) for each in reversed(written))}")
    for line in (*lines, ""):
        say(line)
    for what, files in inventory.unused.items():
        say(f"Not used ({what}): {_examples(files)}")
    for remark in dict.fromkeys(inventory.remarks):
        say(remark)
    option = f"--config {shlex.quote(str(path))}"
    say(f"Next:\n  loader-server preview {option}\n  loader-server run {option} -- python train.py")
    say("\nIn train.py:\n  from loader_client import RemoteDataset")
    first = next(iter(inventory.datasets))
    say(f"  batches = RemoteDataset({str(path)!r}, {first!r}, batch_size=64, shuffle=True)")


def _refuse(inventory: Inventory) -> None:
    say(f"These files in {inventory.top} could not be placed:", err=True)
    kinds = grouped(inventory.unplaced, lambda file: inventory.unplaced[file] or extension(file))
    for files in list(kinds.values())[:_MOST_KINDS]:
        why = inventory.unplaced[files[0]]
        say(f"  {_examples(files)}" + (f" ({why})" if why else ""), err=True)
    raise ServerError(
        f"No config was written, since it might miss labels: {len(inventory.unplaced):,} file(s) have no place in "
        "it. If you do not need them, add --skip PATTERN. Otherwise write the config as docs/sources.md shows."
    )


def _examples(files: list[str]) -> str:
    names = ", ".join(name if name.isprintable() else repr(name) for name in files[:_NAMED])
    return names + (f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else "")


def _write_all(inventory: Inventory, path: Path, written: list[Path]) -> list[str]:
    """Adds each file that it makes to `written`, and gives the lines that describe the datasets."""
    for name, dataset in inventory.datasets.items():
        if dataset.rows:
            header, *rows = dataset.rows
            listing = path.with_name(f"{path.stem}.{name}.jsonl")
            _write(
                listing,
                "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows),
                written,
            )
            dataset.source = {"type": "manifest", "path": listing} | dataset.source
    _write(path, draft(inventory, {}, path, on_trial=True), written)
    try:
        options, lines = run_in_subprocess(lambda: try_out(inventory, path))  # A decoder may crash.
    except ServerError as error:
        raise ServerError(f"No config was written, since it would not work. {error}") from None
    written.pop().unlink()
    _write(path, draft(inventory, options, path), written)
    return lines


def _write(path: Path, text: str, written: list[Path]) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            written.append(path)
            file.write(text)
    except OSError as error:
        raise ServerError(f"Cannot write {path}: {error.strerror}.") from None
