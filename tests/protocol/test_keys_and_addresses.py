import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from loader_protocol.addresses import AccessError, local_socket
from loader_protocol.keys import Key, ensure_key, key_path, read_key


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_racing_servers_make_one_private_key(tmp_path, open_umask):
    path = tmp_path / "new" / "key"
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ensure_key, [path] * 8)) == {read_key(path)}
    assert (mode(path), mode(path.parent), os.listdir(path.parent)) == (0o600, 0o700, ["key"])
    assert ensure_key(tmp_path / "other") != read_key(path)


def test_a_key_that_was_pasted_into_an_editor_is_the_same_key(tmp_path):
    key = Key.random()
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf " + key.secret.hex().upper().encode() + b"\r\n\r\n")
    assert read_key(tmp_path / "key") == key
    assert repr(key) == "Key()"


@pytest.mark.parametrize("content", [b"", b"abcd", b"\xff" * 64, b"z" * 64])
def test_a_damaged_key_is_refused_and_left_alone(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(AccessError, match="is not a key file"):
        ensure_key(tmp_path / "key")
    assert (tmp_path / "key").read_bytes() == content


def test_where_the_key_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    assert key_path() == tmp_path / ".config" / "loader-server" / "key"
    monkeypatch.setenv("LOADER_SERVER_KEY_FILE", "~/variable")
    assert (key_path(), key_path("~/named")) == (tmp_path / "variable", tmp_path / "named")


def test_the_socket_follows_the_real_path_of_the_config(tmp_path, open_umask):
    (tmp_path / "link.yaml").symlink_to("a.yaml")
    a, link, b = (local_socket(tmp_path / name) for name in ("a.yaml", "link.yaml", "b/a.yaml"))
    assert a == link != b
    assert mode(a.parent) == 0o700


@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's"])
def test_an_unsafe_socket_folder_is_refused(tmp_path, fault):
    parent = local_socket(tmp_path).parent.parent / fault.replace(" ", "")
    folder = local_socket(tmp_path, parent).parent
    if fault == "open to others":
        folder.chmod(0o750)
    elif fault == "a link":
        folder.symlink_to(folder.rename(parent / "real"))
    elif os.geteuid() == 0:
        os.chown(folder, 12345, 12345)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.raises(AccessError, match="must be yours alone"):
        local_socket(tmp_path, parent)


def test_a_long_socket_path_names_the_setting(tmp_path):
    with pytest.raises(AccessError, match=r"longer than 103 bytes\. Set LOADER_SERVER_SOCKET_DIR"):
        local_socket(tmp_path, tmp_path / ("x" * 80))
