"""The server's side of loader-server, and the DataLoader that starts a server of its own."""

import importlib
from typing import TYPE_CHECKING, Any

from loader_server.errors import ServerError

if TYPE_CHECKING:
    from loader_server.dataloader.loader import DataLoader, install
    from loader_server.server.launch import Server, start

__all__ = ["DataLoader", "Server", "ServerError", "install", "start"]

_MODULES = {
    "DataLoader": "dataloader.loader",
    "install": "dataloader.loader",
    "Server": "server.launch",
    "start": "server.launch",
}
"""Imported when they are first used: a server's process must not import torch."""


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
