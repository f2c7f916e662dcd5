import errno

import pytest

from loader_server.errors import BadSample, ServerError
from loader_server.pipeline import attempts


@pytest.mark.parametrize(
    ("error", "seconds", "replaceable", "words"),
    [
        (OSError(errno.EIO, "I/O error"), 20, False, "could not be read for 2"),
        (OSError(errno.ESTALE, "Stale file handle"), 20, False, "Check the storage"),
        (OSError(errno.EMFILE, "Too many open files"), 20, False, "Too many open files"),
        (ConnectionResetError(), 20, False, "ConnectionResetError"),
        (MemoryError(), 20, False, "MemoryError"),
        (
            FileNotFoundError(errno.ENOENT, "No such file", "7.jpg"),
            0.5,
            True,
            "cannot be read (No such file).",
        ),
        (OSError(errno.EINVAL, "Invalid argument"), 0, True, "raised OSError"),
        (OSError("image file is truncated"), 0, True, "truncated"),
        (BadSample("is empty"), 0, True, "is empty."),
        (ServerError("needs a library."), 0, False, "needs a library."),
    ],
    ids=repr,
)
def test_how_long_each_error_is_retried_and_whether_it_may_be_replaced(
    monkeypatch, error, seconds, replaceable, words
):
    pauses = []
    monkeypatch.setattr(attempts.time, "sleep", pauses.append)

    def fail(index):
        raise error

    failure = attempts.Attempts("train", "{}.jpg".format, patience=20)(fail, 7)
    assert failure.message.startswith("train: 7.jpg ") and words in failure.message
    assert failure.replaceable == replaceable
    assert seconds <= sum(pauses) <= 1.3 * seconds
