"""The server's log, on standard error."""

import logging

from loader_protocol.text import printable

log = logging.getLogger("loader_server")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("loader-server: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
