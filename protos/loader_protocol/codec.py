"""Messages to frames and back. Whatever is wrong with a peer's bytes raises `ProtocolError`."""

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from loader_protocol.messages import VERSION, FromClient, Message
from loader_protocol.samples import Layout

Frames = Sequence[bytes | memoryview]
_Reader = Callable[[Any, Frames], Any]

_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}
_CLIENT_KINDS = {kind.__name__: kind for kind in typing.get_args(FromClient)}
_MAX_ITEMS = 1 << 22
_MAX_CLIENT_ITEMS = 64
"""msgpack makes room for a list before it reads it, so nested long lists would cost the server seconds."""
_TEXT = "surrogateescape"  # File names need not be UTF-8.


class ProtocolError(ValueError):
    """The bytes are not a message of this protocol."""


class VersionError(ProtocolError):
    """The peer speaks another version."""


def encode(message: Message) -> list[bytes | memoryview]:
    """The header, then each array of the message as a frame of its own, not copied."""
    arrays: list[memoryview] = []
    return [_pack([VERSION, type(message).__name__, message], arrays), *arrays]


def decode(frames: Frames) -> Message:
    message: Message = _decode(frames, _KINDS, _MAX_ITEMS)
    return message


def decode_from_client(frames: Frames) -> FromClient:
    """As `decode`, but whatever a client has no reason to send is refused before it costs any time."""
    message: FromClient = _decode(frames, _CLIENT_KINDS, _MAX_CLIENT_ITEMS)
    return message


def _decode(frames: Frames, kinds: dict[str, Any], max_items: int) -> Any:
    try:
        version, *rest = _unpack(frames[0], max_items)
        if type(version) is int and version != VERSION:
            raise VersionError(
                f"the other side speaks protocol version {version} and this side version {VERSION}. "
                "Install the same release of loader-server on both."
            )
        _read_exactly(int, version, frames)
        kind, body = rest
        return _reader(kinds[_read_choice(tuple(kinds), kind, frames)])(body, frames)
    except ProtocolError:
        raise
    except Exception as error:  # msgpack alone raises half a dozen kinds.
        raise ProtocolError(f"malformed message: {error!r:.200}") from None


def pack_layout(layout: Layout) -> bytes:
    return _pack(layout, [])


@functools.lru_cache(maxsize=256)
def unpack_layout(packed: bytes) -> Layout:
    try:
        layout: Layout = _reader(Layout)(_unpack(packed, _MAX_ITEMS), [])
    except Exception as error:
        raise ProtocolError(f"malformed layout: {error!r:.200}") from None
    return layout


def _pack(value: object, arrays: list[memoryview]) -> bytes:
    def plain(item: Any) -> dict[str, Any]:
        fields = {}
        for name, default, holds_arrays in _fields(item.__class__):
            member = getattr(item, name)
            if holds_arrays and member:
                fields[name] = list(range(len(arrays) + 1, len(arrays) + 1 + len(member)))
                arrays.extend(member)
            elif member != default:
                fields[name] = member
        return fields

    # The packer's default buffer of 256 kB would be mapped and unmapped for every message.
    packed: bytes = msgpack.packb(value, default=plain, unicode_errors=_TEXT, buf_size=4096)
    return packed


def _unpack(packed: bytes | memoryview, max_items: int) -> Any:
    max_items = min(len(packed), max_items)
    return msgpack.unpackb(
        packed, unicode_errors=_TEXT, max_array_len=max_items, max_map_len=max_items, max_ext_len=0
    )


@functools.cache
def _fields(kind: Any) -> list[tuple[str, object, bool]]:
    """Each field's name, its default, and whether it holds arrays."""
    return [
        (
            field.name,
            field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
            field.type == list[memoryview],
        )
        for field in dataclasses.fields(kind)
    ]


@functools.cache
def _reader(kind: Any) -> _Reader:
    """A function that checks unpacked data against the annotation `kind`, and builds it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return functools.partial(_read_record, kind)
    if kind is memoryview:
        return _read_frame
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda data, frames: origin([item(x, frames) for x in _read_exactly(list, data, frames)])
    if origin is dict:
        key, value = map(_reader, arguments)
        return lambda data, frames: {key(k, frames): value(v, frames) for k, v in data.items()}
    if origin is typing.Literal:
        return functools.partial(_read_choice, arguments)
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_read_union, arguments)
    return functools.partial(_read_exactly, kind)


@functools.cache
def _field_readers(kind: Any) -> list[tuple[str, _Reader]]:
    return [(name, _reader(hint)) for name, hint in typing.get_type_hints(kind).items()]


def _read_record(kind: Any, data: Any, frames: Frames) -> Any:
    _read_exactly(dict, data, frames)
    return kind(**{name: read(data[name], frames) for name, read in _field_readers(kind) if name in data})


def _read_frame(data: Any, frames: Frames) -> memoryview:
    if not 0 < _read_exactly(int, data, frames) < len(frames):
        raise ProtocolError(f"malformed message: there is no frame {data}")
    return memoryview(frames[data])


def _read_choice(choices: tuple[str, ...], data: Any, frames: Frames) -> Any:
    if data not in choices:
        raise ProtocolError(f"malformed message: {data!r:.40} is not one of {', '.join(choices)}")
    return data


def _read_union(kinds: tuple[Any, ...], data: Any, frames: Frames) -> Any:
    if type(data) in kinds:
        return data
    for kind in kinds[:-1]:
        with contextlib.suppress(ProtocolError):
            return _reader(kind)(data, frames)
    return _reader(kinds[-1])(data, frames)


def _read_exactly(kind: type, data: Any, frames: Frames) -> Any:
    if kind is float and type(data) is int:
        return float(data)
    if type(data) is not kind:
        raise ProtocolError(f"malformed message: expected {kind.__name__}, not {type(data).__name__}")
    return data
