"""The key file: one secret, from which the CURVE keys of both sides follow."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from loader_protocol.addresses import ENCRYPTED, LOCAL, AccessError

KEY_FILE_VARIABLE = "LOADER_SERVER_KEY_FILE"
_KEY_BYTES = 32


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def random(cls) -> "Key":
        return cls(secrets.token_bytes(_KEY_BYTES))

    def server_options(self) -> dict[int, Any]:
        """ZeroMQ's socket options for the side that listens."""
        return {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: self._private(b"server")}

    def client_options(self) -> dict[int, Any]:
        return {
            zmq.CURVE_SERVERKEY: self._public(b"server"),
            zmq.CURVE_SECRETKEY: self._private(b"client"),
            zmq.CURVE_PUBLICKEY: self._public(b"client"),
        }

    def admits(self, public_key: bytes) -> bool:
        return secrets.compare_digest(public_key, self._public(b"client"))

    def _private(self, role: bytes) -> bytes:
        return hashlib.sha256(role + self.secret).digest()

    def _public(self, role: bytes) -> bytes:
        return bytes(z85.decode(zmq.curve_public(z85.encode(self._private(role)))))


def key_path(named: str | os.PathLike[str] | None = None) -> Path:
    if named := named or os.environ.get(KEY_FILE_VARIABLE):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "loader-server" / "key"


def read_key(path: Path) -> Key:
    try:
        secret = bytes.fromhex(path.read_text("utf-8-sig"))
    except OSError as error:
        raise AccessError(f"Cannot read the key file {path}: {error.strerror}.") from None
    except ValueError:
        secret = b""
    if len(secret) != _KEY_BYTES:
        raise AccessError(f"{path} is not a key file ({2 * _KEY_BYTES} hex digits). Copy the server's again.")
    return Key(secret)


def explain_rejection(address: str, key_file: Path) -> str:
    """Why a handshake with this address may have failed, and what to do."""
    if address.startswith(LOCAL):
        return "whatever listens there is not a loader-server"
    if not address.startswith(ENCRYPTED):
        return "the server wants encryption. Use a tcp:// address"
    try:
        read_key(key_file)
        cause = f"The key in {key_file} is not the server's."
    except AccessError as error:
        cause = str(error)
    return (
        f"the server rejects the handshake. {cause} Copy the server's key file there, or name it with "
        f"key_file= or {KEY_FILE_VARIABLE} (a server without encryption needs a tcp+plain:// address)"
    )


def ensure_key(path: Path) -> Key:
    """Read the key, making it first if there is none. Servers that race end up with the same one."""
    if not path.exists():
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Made with mode 0600.
                print(Key.random().secret.hex(), file=draft, flush=True)
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        except OSError as error:
            raise AccessError(f"Cannot make the key file {path}: {error.strerror}. Set key_file.") from None
    return read_key(path)
