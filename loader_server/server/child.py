"""The process behind `loader_server.start`. It reads its orders from standard input, and answers once."""

import os
import pickle
import shutil
import sys

from loader_server.errors import ServerError
from loader_server.runtime.logs import log_to_stderr
from loader_server.server.running import run_server


def main(owner: int, answer_descriptor: int) -> None:
    log_to_stderr()
    config, socket_dir = pickle.load(sys.stdin.buffer)

    def answer(outcome: object) -> None:
        with os.fdopen(answer_descriptor, "wb") as pipe:
            pickle.dump(outcome, pipe)

    try:
        run_server(config, answer, socket_dir, owner)
    except ServerError as error:
        answer(error)
    finally:
        shutil.rmtree(socket_dir, ignore_errors=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
