"""`loader-server preview`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from loader_protocol.messages import MAX_BATCH, MAX_INDEX, MAX_REPEATS
from loader_protocol.text import printable, suggest
from loader_server.cli.options import chosen, config_option
from loader_server.cli.preview.checkpoints import State, read_states
from loader_server.cli.terminal import say
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.recipe import Recipe

_FORMATS = (".png", ".jpg", ".jpeg", ".webp")
_IN_STATE = ("seed", "epoch", "shuffle", "repeats")


def _number(name: str, least: int, most: int, default: int | None, text: str) -> Callable[..., Any]:
    kind = click.IntRange(least, most)
    return click.option(name, type=kind, metavar="N", default=default, show_default=True, help=text)


def _params(context: click.Context, option: object, given: tuple[str, ...]) -> dict[str, object]:
    try:
        return {name.strip(): json.loads(value) for name, value in (each.split("=", 1) for each in given)}
    except ValueError:
        raise click.BadParameter("write it as size=288, or as size=[288,384].") from None


@click.command("preview")
@click.argument("name", required=False, metavar="[DATASET]")
@config_option
@click.option("--out", "-o", type=Path, metavar="FILE", default="preview.png", show_default=True)
@click.option("--state", type=Path, metavar="FILE", help="A checkpoint. Steps count from the state in it.")
@click.option("--key", metavar="KEY", help="Which of the checkpoint's states, if it holds several.")
@click.option("--seed", type=int, metavar="N", default=0, show_default=True, help="The RemoteDataset's seed.")
@_number("--epoch", 0, MAX_INDEX - 2, 0, "Counted from 0.")
@_number("--step", 0, MAX_INDEX, 0, "Counted from 0 in each epoch.")
@_number("--batch-size", 1, MAX_BATCH, 16, "On each rank.")
@_number("--world-size", 1, MAX_BATCH, 1, "The number of ranks.")
@_number("--rank", 0, MAX_BATCH, None, "Show this rank's batch alone.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="As the RemoteDataset has it.")
@click.option("--drop-last", is_flag=True, help="As the RemoteDataset has it.")
@_number("--repeats", 1, MAX_REPEATS, 1, "As the RemoteDataset has it.")
@click.option(
    "--param", "params", multiple=True, metavar="NAME=VALUE", callback=_params, help="As in set_params."
)
def command(
    name: str | None, path: str, out: Path, state: Path | None, key: str | None, **options: Any
) -> None:
    """Draw a batch as the model gets it.

    Give the seed, epoch, step, batch size and world size of a run, and you see exactly that batch, with its
    augmentation, masks, boxes, captions and file names. DATASET is the config's first unless named.

    \b
    Examples, for a loss spike:
      loader-server preview train --epoch 12 --step 340 --batch-size 64
      loader-server preview train --state checkpoint.pt --batch-size 64
    """
    if options["rank"] is not None and options["rank"] >= options["world_size"]:
        raise click.UsageError(f"--rank must be below --world-size, which is {options['world_size']}.")
    if not -(2**63) <= options["seed"] < 2**64:
        raise click.UsageError("--seed must fit in 64 bits.")
    if out.suffix.lower() not in _FORMATS:
        raise click.UsageError(f"--out must end in one of {', '.join(_FORMATS)}.")
    states = _states(state, key)
    config = read_config(path)
    name = chosen(config, [name] if name else [])[0]
    transforms = Recipe(name, config.settings.datasets[name], config.base).transforms

    # Importing torch takes seconds, which --help and a typing mistake should not cost.
    from loader_server.cli.preview.fetch import Position, fetch
    from loader_server.cli.preview.fields import parts_and_label, without_factories
    from loader_server.cli.preview.parts import conversions, find_parts
    from loader_server.cli.preview.sheet import Card, caption, draw_sheet

    config, fields = without_factories(config, name)
    samples, classes, position = fetch(config, name, Position(**options), states)
    shared = os.path.dirname(os.path.commonprefix([each.name for each in samples]))  # noqa: RUF071
    cards, lines = [], ["rank\tindex\tfile\tlabel"]
    for each in samples:
        if fields:
            parts, label = parts_and_label(each.sample, fields, conversions(transforms), classes)
        else:
            parts = find_parts(each.sample, conversions(transforms))
            label = caption(parts, classes)
        lines.append(f"{each.rank}\t{each.number}\t{each.name}\t{label}")
        cards.append(Card(parts, printable(label), printable(each.name.removeprefix(shared).lstrip("/"))))
    if not any(card.parts.images for card in cards):
        raise ServerError(f"This step of {name} holds no image to draw.")
    sheet = draw_sheet(printable(f"{name}: {position}"), cards, list(map(printable, classes)))
    try:
        sheet.save(out, quality=90)
    except OSError as error:
        raise ServerError(f"Cannot write {out}: {error.strerror or error}.") from None
    say("\n".join(lines))
    say(f"Wrote {out}", err=True)


def _states(checkpoint: Path | None, key: str | None) -> dict[str, State]:
    if checkpoint is None:
        if key is not None:
            raise click.UsageError("--key needs --state.")
        return {}
    for option in _IN_STATE:
        if click.get_current_context().get_parameter_source(option) != click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"The state gives --{option}. Leave out one of the two.")
    states = read_states(checkpoint)
    if key is not None and key not in states:
        raise ServerError(f"{checkpoint} holds no state at {key!r}. {suggest(key, states)}")
    return states if key is None else {key: states[key]}
