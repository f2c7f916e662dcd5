"""Finds a config's servers, and asks them and their members for reports."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from loader_protocol.addresses import LOCAL, AccessError, dataloader_socket, local_socket
from loader_protocol.report import Report
from loader_server.errors import ServerError
from loader_server.server.probe import ask_report

_TIMEOUT = 3.0
_AT_ONCE = 32


@dataclass
class Poll:
    reports: dict[str, Report] = field(default_factory=dict)
    """By address."""
    silent: dict[str, str] = field(default_factory=dict)
    """Why each other address gave none."""
    absent: list[str] = field(default_factory=list)
    """Why each node that was chosen for a cluster is not in it."""


def poll(addresses: list[str], key_file: str | None) -> Poll:
    """An address that only lists members is replaced by them."""
    result = _ask(addresses, key_file)
    for address, report in list(result.reports.items()):
        if report.members or report.absent:
            members = _ask(report.members, key_file)
            del result.reports[address]
            result.reports |= members.reports
            result.silent |= members.silent
            result.absent += report.absent
    return result


def local_servers(config: Path) -> list[str]:
    """The addresses of this user's servers for a config, those of `run` and `start` included.

    If it has none, those of the DataLoaders that are in a pass.
    """
    usual = local_socket(config)
    sockets = [usual] if usual.exists() else []
    for found in usual.parent.parent.glob(f"loader-*/{usual.parent.name}/{usual.name}"):
        with contextlib.suppress(AccessError):  # Another user may have put it there.
            sockets.append(local_socket(config, found.parent.parent))
    pattern = dataloader_socket("*")
    for paths in (sockets, sorted(pattern.parent.glob(pattern.name))):
        if answering := list(_ask([f"{LOCAL}{path}" for path in paths], None).reports):
            return answering
    raise ServerError(
        f"No server for {config} answers on this host. Start one with `loader-server --config {config}`, or "
        "give --address."
    )


def _ask(addresses: list[str], key_file: str | None) -> Poll:
    result = Poll()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        asked = {address: threads.submit(ask_report, address, key_file, _TIMEOUT) for address in addresses}
    for address, answer in asked.items():
        try:
            result.reports[address] = answer.result()
        except ServerError as error:
            result.silent[address] = str(error)
    return result
