"""PROTOCOL.md is normative, so the code is checked against it."""

import dataclasses
import re
import typing
from pathlib import Path

import msgpack
import pytest
import zmq

from loader_protocol import messages, report, samples
from loader_protocol.codec import decode, encode, pack_layout, unpack_layout
from loader_protocol.keys import Key
from tests.protocol.examples import ARRAYS, LAYOUT, MESSAGES

DOCUMENT = (Path(__file__).parents[2] / "protos" / "PROTOCOL.md").read_text()
GOLDEN = {
    name: bytes.fromhex(digits)
    for name, digits in re.findall(r"^(\w+)\n((?:  [0-9a-f]+\n)+)", DOCUMENT, re.M)
}


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_golden_bytes(message):
    frames = [GOLDEN[type(message).__name__], *(ARRAYS if isinstance(message, messages.Batch) else [])]
    assert encode(message) == frames
    assert decode(frames) == message


def test_golden_layout():
    assert pack_layout(LAYOUT) == GOLDEN["Layout"]
    assert unpack_layout(GOLDEN["Layout"]) == LAYOUT


def test_every_kind_has_golden_bytes():
    assert GOLDEN.keys() == {"Layout", *(kind.__name__ for kind in typing.get_args(messages.Message))}


def test_a_header_is_plain_msgpack_without_defaults():
    version, kind, fields = msgpack.unpackb(GOLDEN["Batch"])
    assert (version, kind) == (1, "Batch")
    good = {"count": 1, "layout": GOLDEN["Layout"], "arrays": [1, 2], "values": [["hi"]]}
    assert fields == {"id": 7, "runs": [good, {"count": 1, "bad": "cut short"}], "shared": 1}


def test_the_tables_list_every_field_and_say_which_have_defaults():
    listed = {}
    for name, field, kind in re.findall(r"^\| (?:`([A-Z]\w+)` )?\| (?:`(\w+)` )?\|([^|]*)\|", DOCUMENT, re.M):
        if name:
            fields = listed[name] = []
        fields += [(field, "(" in kind)] if field else []
    records = {kind for module in (messages, report, samples) for kind in vars(module).values()
               if dataclasses.is_dataclass(kind)}  # fmt: skip
    assert listed == {
        kind.__name__: [(f.name, f.default is not f.default_factory) for f in dataclasses.fields(kind)]
        for kind in records
    }


def test_the_version_limits_and_codes_are_those_stated():
    assert DOCUMENT.startswith(f"# The loader-server protocol, version {messages.VERSION}\n")
    assert f"1 to {messages.MAX_BATCH:,} " in DOCUMENT
    assert f"{messages.MAX_PENDING:,} unanswered" in DOCUMENT
    assert f"{messages.MAX_REQUEST_BYTES:,} bytes" in DOCUMENT
    assert set(re.findall(r"^\| `([a-z]+)` \|", DOCUMENT, re.M)) == set(typing.get_args(messages.RefusalCode))


def test_golden_public_keys():
    options = Key(bytes(range(32))).client_options()
    assert (
        f"server {options[zmq.CURVE_SERVERKEY].hex()}\nclient {options[zmq.CURVE_PUBLICKEY].hex()}"
        in DOCUMENT
    )
