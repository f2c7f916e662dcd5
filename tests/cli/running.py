"""Ways to call the command line."""

import contextlib
import json
import subprocess
import sys

from click.testing import CliRunner

from loader_server.cli.main import main
from loader_server.runtime.logs import log


def call(*arguments):
    """In this process, which is quick. Commands that fork or change folder need `command_line`."""
    before = log.handlers, log.propagate
    try:
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    finally:
        log.handlers, log.propagate = before


@contextlib.contextmanager
def running(*arguments, **options):
    command = [sys.executable, "-m", "loader_server", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def write_config(folder, config):
    path = folder / "data.yaml"
    path.write_text(json.dumps(config))
    return path
