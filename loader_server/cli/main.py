"""`loader-server`: serves a config, or runs a subcommand."""

import importlib
import signal
from typing import Any

import click

from loader_protocol.addresses import AccessError
from loader_protocol.text import printable
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.runtime.logs import log_to_stderr
from loader_server.server.serving import ready_line, run_server

SUBCOMMANDS = {
    "demo": "demo.command",
    "init": "init.command",
    "check": "check.command",
    "preview": "preview.command",
    "prepare": "prepare.command",
    "cache": "cache",
    "run": "run",
    "status": "status.command",
    "schema": "schema",
}


class _Commands(click.Group):
    """Imports a subcommand only when it is called, so that the server loads no image library."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        command: click.Command = importlib.import_module(f"loader_server.cli.{SUBCOMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ServerError, AccessError) as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None


@click.group(
    cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option("--config", "-c", metavar="FILE", help="The config to serve, such as data.yaml.")
@click.option("--address", metavar="tcp://HOST:PORT", help="Also listen here, for trainers on other hosts.")
@click.option("--workers", metavar="N", help="The number of worker processes. [default: one for each core]")
@click.option(
    "--ray", metavar="ADDRESS", help="Serve from the nodes of this Ray cluster: auto, or HOST:PORT."
)
@click.option("--ray-label", metavar="KEY=VALUE", help="Use the Ray nodes with this label. [default: no GPU]")
@click.version_option(package_name="loader-server")
@click.pass_context
def main(
    context: click.Context,
    config: str | None,
    address: str | None,
    workers: str | None,
    ray: str | None,
    ray_label: str | None,
) -> None:
    """Decode and augment images once, and stream batches to any number of PyTorch trainers.

    With --config and no command, serve until Ctrl-C or SIGTERM.
    """
    log_to_stderr()
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise click.UsageError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    if config is None:
        raise click.UsageError(
            "Give --config FILE, or a command. `loader-server init FOLDER` writes a config."
        )
    if ray_label is not None and ray is None:
        raise click.UsageError("--ray-label needs --ray.")
    loaded = read_config(config, address=address, workers=workers)
    if ray is not None:
        from loader_server.cluster.command import run_cluster  # Ray is optional, and slow to import.

        run_cluster(loaded, ray, ray_label, lambda line: click.echo(printable(line)))
        return
    run_server(loaded, lambda report: click.echo(printable(ready_line(report))))
