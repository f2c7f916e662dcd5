"""Faults that are the user's to fix. They are shown as a message, with no traceback."""


class ServerError(Exception):
    """The server cannot start or be reached. The message names the cause and the fix."""


class BadSample(Exception):
    """A sample that will never load. The message goes on from the sample's name: "is empty"."""
