"""What the user's `server` argument points at."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch.utils.data import Dataset

from loader_client.errors import LoaderError
from loader_protocol.addresses import ENCRYPTED, LOCAL, PLAIN, AccessError, local_socket
from loader_protocol.hashing import digest
from loader_protocol.keys import key_path
from loader_protocol.messages import DatasetInfo
from loader_protocol.report import Profile

Server = str | os.PathLike[str] | Sequence[str]


def _holds_text(server: Iterable[object]) -> bool:
    """It looks at one item at most, since a Dataset may be slow."""
    return isinstance(server, Iterator) or isinstance(next(iter(server), ""), str)


@dataclass
class Target:
    """Plain data that outlives a connection, and is copied to child processes."""

    addresses: list[str]
    config: Path | None
    name: str | None
    key_file: Path
    info: DatasetInfo | None = None
    """The dataset as the first server described it. Every later server must agree."""
    members: list[str] = field(default_factory=list)
    """The servers that an address last listed, so that a copy can do without that address."""
    profiles: dict[str, Profile] = field(default_factory=dict)
    """The latest from each address."""

    @classmethod
    def parse(cls, server: Server, name: str | None, key_file: str | os.PathLike[str] | None) -> "Target":
        if isinstance(server, os.PathLike) or (isinstance(server, str) and "://" not in server):
            config = Path(server).expanduser().absolute()
            if not config.is_file():
                raise LoaderError(
                    f"There is no config file {config}. Give the file that the server was started with, "
                    "or an address such as tcp://HOST:5555."
                )
            try:
                return cls([f"{LOCAL}{local_socket(config)}"], config, name, key_path(key_file))
            except AccessError as error:
                raise LoaderError(str(error)) from None
        if not isinstance(server, Iterable) or isinstance(server, Dataset) or not _holds_text(server):
            raise TypeError(
                f"RemoteDataset takes a config file or a server's address, not a {type(server).__name__}. For a "
                "Dataset of your own, use loader_server.DataLoader(dataset, ...), which starts a server itself."
            )
        addresses = [server] if isinstance(server, str) else list(dict.fromkeys(server))
        if not addresses or not all(address.startswith((LOCAL, ENCRYPTED, PLAIN)) for address in addresses):
            raise ValueError(f"server must be a config file or addresses like tcp://HOST:5555: {server!r}")
        return cls(addresses, None, name, key_path(key_file))

    def how_to_start(self) -> str:
        if self.config is None:
            return f"Start one with: loader-server --config FILE --address {self.addresses[0]}"
        return (
            f"Start one with: loader-server --config {self.config} "
            "(after loader_server.start, pass the handle's address instead of the file)"
        )

    def check_variables(self, variables: dict[str, str]) -> None:
        """A trainer that names the config file means that file as its own environment would fill it in."""
        if self.config is None or self.info is not None:
            return
        for name, theirs in variables.items():
            if name in os.environ and digest(os.environ[name]) != theirs:
                raise LoaderError(
                    f"{self.config} uses ${{{name}}}, which is {os.environ[name]!r} here but was something "
                    "else when the server started. Restart the server with this value."
                )

    def check_info(self, address: str, info: DatasetInfo) -> None:
        known = self.info = self.info or info
        for what, ours, theirs in (
            ("data", f"{known.size:,} samples", f"{info.size:,} samples"),
            ("data", known.fingerprint, info.fingerprint),
            ("data", known.content, info.content),
            *((f"data in {name}", own, info.files.get(name, own)) for name, own in known.files.items()),
            ("transforms or options", known.recipe, info.recipe),
            ("image libraries", known.libraries, info.libraries),
        ):
            if ours != theirs:
                raise LoaderError(
                    f"{known.name}: the server at {address} has other {what} ({theirs}) than this run "
                    f"began with ({ours}). Start it with the same, or make a new RemoteDataset."
                )
