"""Strategies for headers that no client or server would send."""

import msgpack
from hypothesis import strategies as st

from loader_protocol.codec import encode
from tests.protocol.examples import MESSAGES

INTEGERS = st.integers(-(2**63), 2**64 - 1)
PLAIN = (
    st.none()
    | st.booleans()
    | INTEGERS
    | st.floats(allow_nan=False)
    | st.text(max_size=8)
    | st.binary(max_size=16)
)
ANYTHING = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
_HEADERS = st.sampled_from([encode(message)[0] for message in MESSAGES])


@st.composite
def _with_a_changed_byte(draw):
    header = draw(_HEADERS)
    place = draw(st.integers(0, len(header) - 1))
    return header[:place] + draw(st.binary(max_size=2)) + header[place + draw(st.sampled_from([1, 9999])) :]


@st.composite
def _with_a_changed_field(draw):
    version, kind, fields = msgpack.unpackb(draw(_HEADERS))
    return msgpack.packb([version, kind, {**fields, draw(st.sampled_from([*fields, "new"])): draw(ANYTHING)}])


GARBAGE = (
    st.binary(max_size=40) | ANYTHING.map(msgpack.packb) | _with_a_changed_byte() | _with_a_changed_field()
)
