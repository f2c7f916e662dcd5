import fcntl
import os

from hypothesis import given
from hypothesis import strategies as st

from loader_server.cache.records import verified, wait_for_lock, with_checksum, write_all


@given(st.binary(max_size=40), st.integers(0, 2**64 - 2), st.integers(0))
def test_only_a_whole_record_under_its_own_key_gives_data(data, key, place):
    record = with_checksum(data, key)
    assert verified(record, key) == verified(memoryview(record), key) == data
    place %= len(record)
    flipped = record[:place] + bytes([record[place] ^ 1]) + record[place + 1 :]
    assert verified(flipped, key) is verified(record[:place], key) is verified(record, key + 1) is None


def test_short_writes_are_continued(tmp_path, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: write(descriptor, data[:3], offset))
    with open(tmp_path / "file", "wb") as file:
        write_all(file.fileno(), b"0123456789", 2)
    assert (tmp_path / "file").read_bytes() == b"\0\0" + b"0123456789"


def test_the_wait_for_a_held_lock_ends(tmp_path):
    with open(tmp_path / "lock", "wb") as second:
        with open(tmp_path / "lock", "wb") as first:
            assert wait_for_lock(fcntl.flock, first.fileno(), 0)
            assert not wait_for_lock(fcntl.flock, second.fileno(), 0.02)
        assert wait_for_lock(fcntl.flock, second.fileno(), 0)
