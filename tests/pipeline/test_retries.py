import errno

import pytest

from loader_server.errors import BadSample, ServerError
from loader_server.pipeline import retries as attempts
from loader_server.runtime.inputs import records
from tests.kit import InProcess, folder_dataset, make_folder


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

    failure = attempts.Retries("train", "{}.jpg".format, patience=20)(fail, 7)
    assert failure.message.startswith("train: 7.jpg ") and words in failure.message
    assert failure.replaceable == replaceable
    assert seconds <= sum(pauses) <= 1.3 * seconds


def test_a_file_that_is_known_to_be_missing_is_not_waited_for(monkeypatch, tmp_path):
    pauses = []
    monkeypatch.setattr(attempts.time, "sleep", pauses.append)
    attempt = attempts.Retries("train", str, patience=20).knowing(frozenset({7}), lambda index: False)
    assert attempt(lambda index: (tmp_path / "absent").read_bytes(), 7).replaceable and not pauses


def test_a_file_that_is_caught_in_the_middle_of_a_write_is_read_again(monkeypatch, tmp_path):
    path = make_folder(tmp_path, 1) / "class0" / "00000.jpg"
    served, whole = InProcess(folder_dataset(tmp_path)), path.read_bytes()
    monkeypatch.setattr(records, "_WRITING_NANOSECONDS", 10**12)
    monkeypatch.setattr(attempts.time, "sleep", lambda seconds: path.write_bytes(whole))
    path.write_bytes(whole[:100])
    assert served.samples()[0][0].shape == (3, 32, 32)
