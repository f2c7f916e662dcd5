"""Host names that resolve to loopback. Nothing here listens on, or sends to, anything else."""

import socket

import pytest
import zmq

from loader_server.server import sockets


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(socket, "gethostname", lambda: "Node7")
    monkeypatch.setattr(socket, "gethostbyname", lambda host: "192.0.2.7" if host == "wired" else "127.0.0.1")
    monkeypatch.setattr(sockets.log, "warning", lambda text, *values: lines.append(text % values))
    return lines


@pytest.mark.parametrize(
    ("address", "bound", "warning"),
    [
        ("tcp://node7:5", "tcp://*:5", "listens on every interface"),
        ("tcp://node7.example.org:5", "tcp://*:5", "listens on every interface"),
        ("tcp+plain://node7:5", "tcp://127.0.0.1:5", "no other host can reach tcp+plain://node7:5"),
        ("tcp://alias:5", "tcp://127.0.0.1:5", "no other host can reach tcp://alias:5"),
        ("tcp://localhost:5", "tcp://127.0.0.1:5", None),
        ("tcp://node7.localhost:5", "tcp://127.0.0.1:5", None),
        ("tcp://127.0.0.1:5", "tcp://127.0.0.1:5", None),
        ("tcp://[::1]:5", "tcp://[::1]:5", None),
        ("tcp://wired:5", "tcp://192.0.2.7:5", None),
        ("tcp+plain://*:5", "tcp://*:5", None),
    ],
)
def test_only_the_hosts_own_name_with_a_key_is_widened(said, address, bound, warning):
    assert sockets._bindable(address) == bound
    assert [warning in line for line in said] == ([True] if warning else [])


def test_a_plain_address_stays_on_loopback_and_the_log_says_so(said, tmp_path_factory):
    opened = sockets.Sockets(tmp_path_factory.mktemp("s") / "s", "tcp+plain://node7:0", None, 1, print)
    try:
        assert opened.sockets[1].get_string(zmq.LAST_ENDPOINT).startswith("tcp://127.0.0.1:")
        assert opened.addresses[1].startswith("tcp+plain://node7:") and len(said) == 1
    finally:
        opened.close()
