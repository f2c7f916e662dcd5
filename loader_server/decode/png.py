"""A decoder for the common kinds of PNG that is twice as fast as Pillow's, and gives the same bytes."""

import struct
import zlib

import kornia_rs
from PIL import PngImagePlugin

from loader_server.sample.reader import Pixels

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">IIBB")
_CHUNK = struct.Struct(">I4s")
_MODES = {0: "mono", 2: "rgb", 3: "mono", 6: "rgba"}
"""By colour type: grey, RGB, palette indices and RGBA."""


def decode_png(data: bytes) -> Pixels | None:
    """What `np.asarray(Image.open(...))` gives. None if it is no such PNG, or Pillow must judge its damage."""
    if not (data.startswith(_START) and _is_plain(data)):
        return None
    width, height, bits, colour_type = _HEADER.unpack_from(data, len(_START))
    if bits != 8 or colour_type not in _MODES:
        return None
    try:
        pixels: Pixels = kornia_rs.io.decode_image_png_u8(data, (height, width), _MODES[colour_type])
    except Exception:  # It raises nothing narrower.
        return None
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def without_large_chunks(data: bytes) -> bytes:
    """Leaves out the colour profiles and texts for whose size Pillow would refuse a PNG. They change no pixel."""
    kept, start, offset = [], 0, 8
    while data.startswith(_START) and offset + 12 <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        end = offset + length + 12
        if kind in (b"iCCP", b"zTXt", b"iTXt") and _unpacks_too_large(kind, data[offset + 8 : end - 4]):
            kept.append(data[start:offset])
            start = end
        offset = end
    return b"".join([*kept, data[start:]]) if kept else data


def _unpacks_too_large(kind: bytes, body: bytes) -> bool:
    # After the name comes a byte for the method, or for whether it is packed.
    packed = body.partition(b"\0")[2][1:]
    if kind == b"iTXt":
        packed = packed[1:].split(b"\0", 2)[-1]
    unpacker = zlib.decompressobj()
    try:
        unpacker.decompress(packed, PngImagePlugin.MAX_TEXT_CHUNK)
    except zlib.error:
        return False
    return bool(unpacker.unconsumed_tail)


def _is_plain(data: bytes) -> bool:
    """Whether it is a whole, still image, with nothing after its pixels that Pillow would act on."""
    offset, past_pixels = 8, False
    while offset + 12 <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        if kind == b"IEND":
            return past_pixels
        if kind == b"IDAT":
            past_pixels = True
        elif kind in (b"acTL", b"fcTL") or (past_pixels and not _is_date(kind, data, offset + 8)):
            return False
        offset += length + 12
    return False


def _is_date(kind: bytes, data: bytes, start: int) -> bool:
    """ImageMagick ends its files with these."""
    return kind == b"tIME" or (kind == b"tEXt" and data.startswith(b"date:", start))
