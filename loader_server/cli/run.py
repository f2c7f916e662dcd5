"""`loader-server run`."""

import os
import shutil
import signal

import click

from loader_protocol.addresses import SOCKET_DIR_VARIABLE
from loader_server.cli.options import config_option, workers_option
from loader_server.cli.terminal import say
from loader_server.config.reader import read_config
from loader_server.server.launch import Server
from loader_server.server.probe import ask_report
from loader_server.server.serving import ready_line

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # As in a shell.


@click.command("run", context_settings={"allow_interspersed_args": False})
@config_option
@workers_option
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
def command(path: str, workers: str | None, argv: tuple[str, ...]) -> None:
    """Run a command with a server of its own.

    The server starts first, and ends when the command does, however that ends. Signals go to the command,
    and its exit code is this one's. Its trainers name the same config file.

    \b
    Example:
      loader-server run --config data.yaml -- python train.py
    """
    if not shutil.which(argv[0]) and not os.path.exists(argv[0]):
        say(f"Error: there is no command {argv[0]!r}.", err=True)
        raise SystemExit(_NOT_FOUND)
    with Server(read_config(path, workers=workers)) as server:
        say(ready_line(ask_report(server.address)), err=True)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on.
            signal.signal(number, signal.SIG_DFL)
        # The command takes over this process, so nothing stands between it and its signals or terminal. The
        # server watches this process id, and cleans up after itself even if the command is killed outright.
        try:
            os.execvpe(argv[0], argv, {**os.environ, SOCKET_DIR_VARIABLE: str(server.socket_dir)})
        except OSError as error:
            say(f"Error: cannot run {argv[0]!r}: {error.strerror}.", err=True)
            raise SystemExit(_NOT_RUNNABLE) from None
