"""The server's side of loader-server."""

from loader_server.errors import ServerError
from loader_server.server.launch import Server, start

__all__ = ["Server", "ServerError", "start"]
