"""The program behind `loader_server.start`. It gets its config through a pipe."""

import shutil
import sys
from multiprocessing.connection import Connection

from loader_server.errors import ServerError
from loader_server.workers.launcher import Launcher


def _main(pipe: Connection) -> None:
    launcher = Launcher()
    launcher.start_early()
    from loader_server.runtime.logs import log_to_stderr
    from loader_server.server.serving import run_server

    log_to_stderr()
    config, socket_dir, owner = pipe.recv()
    try:
        run_server(config, lambda report: pipe.send(report.addresses), socket_dir, owner, launcher)
    except ServerError as error:
        pipe.send(error)
    finally:
        shutil.rmtree(socket_dir, ignore_errors=True)


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
