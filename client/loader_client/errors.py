"""What a trainer may have to catch."""

from loader_protocol.text import printable


class LoaderError(RuntimeError):
    """The data cannot be served. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class SampleError(LoaderError):
    """One sample cannot be made. The server goes on."""


class LoaderTimeout(LoaderError):
    """Nothing came within `timeout` seconds."""
