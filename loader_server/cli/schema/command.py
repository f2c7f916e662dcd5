"""`loader-server schema`."""

import json

import click

from loader_server.cli.schema.generator import config_schema


@click.command("schema")
def command() -> None:
    """Print the config's JSON Schema, for editors.

    \b
    Save it, and name it in the config's first line:
      loader-server schema > data.schema.json
      # yaml-language-server: $schema=data.schema.json
    """
    click.echo(json.dumps(config_schema(), indent=1))
