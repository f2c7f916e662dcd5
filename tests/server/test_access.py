import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

import loader_server
from loader_client import LoaderError, LoaderTimeout, RemoteDataset
from loader_protocol.keys import Key, ensure_key, key_path, read_key
from loader_server import ServerError
from loader_server.server.probe import ask_report
from tests.kit import folder_dataset, one_dataset, stream_digest
from tests.server.peers import Peer, family


@pytest.fixture(scope="module")
def secure(photos):
    with loader_server.start(
        one_dataset(folder_dataset(photos), workers=1, address="tcp://127.0.0.1:0")
    ) as running:
        yield running


@pytest.fixture(scope="module")
def plain(photos):
    config = one_dataset(folder_dataset(photos), workers=1, address="tcp+plain://localhost:0")
    with loader_server.start(config) as running:
        yield running


def digest(address, **options):
    with RemoteDataset(address, "train", batch_size=25, timeout=30, **options) as data:
        return stream_digest(data)


def refusals(address, key_file=None):
    """What a trainer and a status request are told. Neither may be a time-out."""
    with pytest.raises(LoaderError) as trainer:
        digest(address, key_file=key_file)
    with pytest.raises(ServerError, match="Cannot ask") as status:
        ask_report(address, key_file, timeout=30)
    assert not isinstance(trainer.value, LoaderTimeout)
    return str(trainer.value), str(status.value)


def test_every_transport_gives_the_same_bytes_with_no_setting_up(secure, plain):
    assert digest(secure.addresses[1]) == digest(plain.addresses[1]) == digest(secure.address)
    assert stat.S_IMODE(key_path().stat().st_mode) == 0o600
    assert ask_report(secure.addresses[1]).ready


def test_a_server_without_an_address_opens_no_port(server):
    assert [c for process in family(server.pid) for c in process.net_connections("inet")] == []


def test_the_local_socket_is_its_owners_alone(secure):
    path = Path(secure.address.removeprefix("ipc://"))
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    if os.geteuid() == 0:
        code = "import os, socket, sys; os.setuid(12345); socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
        assert (
            "PermissionError"
            in subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True).stderr
        )


def test_a_wrong_key_is_named(secure, tmp_path):
    ensure_key(tmp_path / "wrong")
    for message in refusals(secure.addresses[1], tmp_path / "wrong"):
        assert f"The key in {tmp_path / 'wrong'} is not the server's. Copy the server's key file" in message


def test_a_missing_key_is_named_and_not_made_up(secure, tmp_path):
    for message in refusals(secure.addresses[1], tmp_path / "absent"):
        assert f"Cannot read the key file {tmp_path / 'absent'}" in message
    assert not (tmp_path / "absent").exists()


def test_the_wrong_scheme_is_named(secure, plain):
    for message in refusals(secure.addresses[1].replace("tcp", "tcp+plain")):
        assert "Use a tcp:// address" in message
    for message in refusals(plain.addresses[1].replace("tcp+plain", "tcp")):
        assert "needs a tcp+plain:// address" in message


def test_the_servers_public_key_alone_admits_nobody(secure):
    options = Key.random().client_options()
    options[zmq.CURVE_SERVERKEY] = read_key(key_path()).client_options()[zmq.CURVE_SERVERKEY]
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        for option, value in options.items():
            stranger.set(option, value)
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            stranger.connect(secure.addresses[1])
            refused = monitor.poll(30_000)
            stranger.disable_monitor()
    assert refused
    with Peer(secure.addresses[1], read_key(key_path()).client_options()) as friend:
        assert friend.greet().dataset.size == 100


def test_a_key_file_can_be_named_on_both_sides(serve, photos, tmp_path, monkeypatch, secure):
    key = tmp_path / "team.key"
    team = serve(
        one_dataset(folder_dataset(photos), workers=1, address="tcp://127.0.0.1:0", key_file=str(key))
    )
    assert "is not the server's" in refusals(team.addresses[1])[0]
    assert digest(team.addresses[1], key_file=key) == digest(secure.address)
    monkeypatch.setenv("LOADER_SERVER_KEY_FILE", str(key))
    assert digest(team.addresses[1]) == digest(secure.address)


def test_a_port_in_use_is_named(secure, photos):
    with pytest.raises(ServerError, match=f"Cannot listen on {secure.addresses[1]}: Address already in use"):
        loader_server.start(one_dataset(folder_dataset(photos), address=secure.addresses[1]))
