import contextlib

import pytest

from loader_client import RemoteDataset, iterator


@pytest.fixture
def remote(server, monkeypatch):
    """`remote(name, ...)` gives a dataset on the shared server that is closed after the test."""
    monkeypatch.setattr(iterator, "_first_epochs", {})
    with contextlib.ExitStack() as stack:
        yield lambda name="train", batch_size=16, **options: stack.enter_context(
            RemoteDataset(server.address, name, batch_size=batch_size, timeout=30, **options)
        )
