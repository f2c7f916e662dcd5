"""Options that several commands take."""

from collections.abc import Sequence

import click

from loader_protocol.text import suggest
from loader_server.config.model import Config
from loader_server.errors import ServerError

config_option = click.option(
    "--config", "-c", "path", metavar="FILE", default="data.yaml", show_default=True, help="The config."
)
workers_option = click.option(
    "--workers", metavar="N", help="The number of processes. [default: the config's, or one for each core]"
)
datasets_argument = click.argument("names", nargs=-1, metavar="[DATASET]...")


def chosen(config: Config, names: Sequence[str]) -> list[str]:
    """The datasets that were named, or else all."""
    for name in names:
        if name not in config.settings.datasets:
            raise ServerError(f"There is no dataset {name!r}. {suggest(name, config.settings.datasets)}")
    return list(dict.fromkeys(names or config.settings.datasets))
