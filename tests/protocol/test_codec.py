import contextlib
import dataclasses
import pickle
import subprocess
import sys
import typing

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_protocol.codec import (
    ProtocolError,
    VersionError,
    decode,
    decode_from_client,
    encode,
    pack_layout,
    unpack_layout,
)
from loader_protocol.messages import VERSION, Batch, Cancel, FromClient, Hello, Message, Refusal
from loader_protocol.samples import Layout, Run
from tests.protocol.examples import ARRAYS, MESSAGES
from tests.protocol.garbage import GARBAGE, INTEGERS

SIMPLE = {int: INTEGERS, float: st.floats(allow_nan=False), memoryview: st.binary(max_size=9).map(memoryview)}


def values_of(kind, depth=4):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return st.builds(kind, **{k: values_of(v, depth) for k, v in typing.get_type_hints(kind).items()})
    if origin in (list, tuple):
        return (
            st.lists(values_of(arguments[0], depth - 1), max_size=2).map(origin)
            if depth
            else st.builds(origin)
        )
    if origin is dict:
        return st.dictionaries(*map(values_of, arguments), max_size=2)
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin:
        return st.one_of([values_of(each, depth) for each in arguments])
    return SIMPLE[kind] if kind in SIMPLE else st.from_type(kind)


def header(kind, **fields):
    return msgpack.packb([VERSION, kind, fields])


@settings(max_examples=200)
@given(values_of(Message))
def test_every_message_survives_the_round_trip(message):
    assert decode(encode(message)) == message


@settings(max_examples=40)
@given(values_of(Layout, depth=2))
def test_every_layout_survives_the_round_trip(layout):
    assert unpack_layout(pack_layout(layout)) == layout


@settings(max_examples=500)
@given(GARBAGE)
def test_garbage_is_refused_or_read_as_a_proper_message(packed):
    with contextlib.suppress(ProtocolError):
        assert isinstance(unpack_layout(packed), Layout)
    with contextlib.suppress(ProtocolError):
        assert isinstance(decode_from_client([packed]), FromClient)
    try:
        message = decode([packed, *ARRAYS])
    except ProtocolError as error:
        assert len(str(error)) < 500
    else:
        assert isinstance(decode(encode(message)), type(message))


@pytest.mark.parametrize(
    "frames",
    [
        [],
        [b""],
        [pickle.dumps(Hello())],
        [header("Hello") + b"\0"],
        [header("Nothing")],
        [header("Run", count=1)],
        [header("Cancel")],
        [header("Cancel", id=True)],
        [header("Cancel", id=1.0)],
        [header("Cancel", id=msgpack.ExtType(1, b"x"))],
        [header("Refusal", code="other", message="")],
        [header("Batch", id=1, runs=[{"count": 1, "arrays": [0]}])],
        [header("Batch", id=1, runs=[{"count": 1, "arrays": [2]}]), b"one frame"],
        [msgpack.packb([True, "Bye", {}])],
        [b"\x91" * 100_000],
        [b"\xdd\xff\xff\xff\xff"],
    ],
    ids=lambda frames: repr(frames)[:40],
)
def test_malformed_messages_are_refused(frames):
    with pytest.raises(ProtocolError, match="malformed"):
        decode(frames)


def test_a_server_reads_only_what_a_client_has_reason_to_send():
    for message in MESSAGES:
        if isinstance(message, FromClient):
            assert decode_from_client(encode(message)) == message
        else:
            with pytest.raises(ProtocolError):
                decode_from_client(encode(message))
    with pytest.raises(ProtocolError, match="max_array_len"):
        decode_from_client([header("Hello", padding=[0] * 65)])


@pytest.mark.parametrize("rest", [["Hello", {}], [], ["Unheard of", 1, 2]])
def test_another_version_is_named_whatever_follows_it(rest):
    with pytest.raises(VersionError, match=f"version {VERSION + 1} and this side version {VERSION}"):
        decode([msgpack.packb([VERSION + 1, *rest])])


def test_an_added_field_is_ignored():
    assert decode([header("Cancel", id=3, added=[1])]) == Cancel(3)


def test_a_file_name_that_is_not_utf8_survives():
    refusal = Refusal("sample", b"caf\xe9.jpg".decode(errors="surrogateescape"))
    assert decode(encode(refusal)) == refusal


def test_arrays_are_not_copied():
    pixels = bytearray(b"abcdef")
    run = Run(3, arrays=[memoryview(pixels)], values=[[1, 2, 3]]).cut(1, 3)
    [received] = decode(encode(Batch(0, [run]))).runs
    pixels[2] = ord("C")
    assert (received.count, bytes(received.arrays[0]), received.values) == (2, b"Cdef", [[2, 3]])


def test_the_protocol_imports_neither_torch_nor_either_side():
    code = "import sys, loader_protocol.codec, loader_protocol.keys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "loader_client", "loader_server"} & set(modules)
