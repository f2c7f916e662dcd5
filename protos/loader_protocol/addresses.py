"""Where a server listens, and how a trainer finds it."""

import os
import stat
from pathlib import Path

from loader_protocol.hashing import digest

SOCKET_DIR_VARIABLE = "LOADER_SERVER_SOCKET_DIR"
LOCAL, ENCRYPTED, PLAIN = "ipc://", "tcp://", "tcp+plain://"

_MAX_SOCKET_PATH = 103  # macOS's limit; Linux allows 107.
_FIX = f"Set {SOCKET_DIR_VARIABLE} to a short path on a local disk, for both server and trainers."


class AccessError(Exception):
    """A socket folder or a key file cannot be used safely."""


def local_socket(config: Path, parent: Path | None = None) -> Path:
    """The private socket of the server for this config, in a folder that is made if need be."""
    return _socket(digest(str(config.resolve())), parent)


def dataloader_socket(token: str) -> Path:
    """The private socket of a DataLoader's server. With "*", the pattern of them all."""
    return _socket(f"dl-{token}", None)


def _socket(name: str, parent: Path | None) -> Path:
    path = _folder(parent) / f"{name}.sock"
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise AccessError(f"The socket path {path} is longer than {_MAX_SOCKET_PATH} bytes. {_FIX}")
    private_folder(parent)
    return path


def private_folder(parent: Path | None = None) -> Path:
    """The folder that only this user can enter. It is made if need be."""
    folder = _folder(parent)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise AccessError(f"Cannot make the socket folder {folder}: {error.strerror}. {_FIX}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise AccessError(f"The socket folder {folder} must be yours alone (mode 0700). Remove it. {_FIX}")
    return folder


def _folder(parent: Path | None) -> Path:
    # Not TMPDIR: it is often too long, and differs between the steps of a cluster job.
    parent = parent or Path(os.environ.get(SOCKET_DIR_VARIABLE) or "/tmp").expanduser().absolute()
    return parent / f"loader-server-{os.getuid()}"


def endpoint(address: str) -> str:
    """The address as ZeroMQ spells it."""
    return address.replace(PLAIN, ENCRYPTED, 1)
