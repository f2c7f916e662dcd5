"""What a JPEG's segments say, up to its first scan."""

import struct
from typing import NamedTuple

from loader_server.errors import BadSample

START, END = b"\xff\xd8", b"\xff\xd9"

_SCAN, _APP1 = 0xDA, 0xE1
_SEQUENTIAL = (0xC0, 0xC1)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITHOUT_LENGTH = frozenset({0x00, 0x01, *range(0xD0, 0xDA)})
_MAX_SIDE = 65_500


class Header(NamedTuple):
    height: int
    width: int
    components: int
    size_at: int
    """The offset of the frame's height and width."""
    scan_at: int
    """The offset of the first entropy-coded byte."""
    single_scan: bool
    """Grey or three channels, in one Huffman-coded scan: a window of it can be decoded."""
    exif: bytes | None
    xmp: bytes | None = None

    def resized(self, data: bytes | memoryview, height: int, width: int) -> bytes:
        """The header's bytes, claiming another size."""
        size = struct.pack(">HH", height, width)
        return b"".join((data[: self.size_at], size, data[self.size_at + 4 : self.scan_at]))


def read_header(data: bytes) -> Header:
    """Also refuses a file that is cut short: a partial decode would notice that only for some crops."""
    at, frame, kind, exif, xmp = 2, 0, 0, None, None
    try:
        while True:
            at = data.index(0xFF, at) + 1
            marker = data[at]
            if marker == 0xFF or marker in _WITHOUT_LENGTH:
                continue
            body, at = at + 3, at + 1 + max(2, data[at + 1] << 8 | data[at + 2])
            if marker == _SCAN:
                break
            if marker in _FRAMES:
                frame, kind = body, marker
            elif marker == _APP1 and exif is None and data.startswith(b"Exif\0\0", body):
                exif = data[body:at]
            elif marker == _APP1 and data.startswith(b"http://ns.adobe.com/xap/1.0/\0", body):
                xmp = data[body:at]
        data.rindex(END, at)
    except (ValueError, IndexError):
        raise BadSample(f"is cut short ({len(data):,} bytes, no end marker)") from None
    precision, height, width, components = struct.unpack_from(">BHHB", data, frame)
    sampling = data[frame + 7 : frame + 6 + 3 * components : 3]
    if not frame or not sampling or not 0 < height <= _MAX_SIDE or not 0 < width <= _MAX_SIDE:
        raise BadSample("has a damaged JPEG header")
    single = kind in _SEQUENTIAL and precision == 8 and components in (1, 3) and data[body] == components
    return Header(height, width, components, frame + 1, at, single, exif, xmp)
