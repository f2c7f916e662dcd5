"""A JPEG that decodes no more than the window asked for."""

import numpy as np
import xxhash
from PIL import Image

from loader_server.decode import libjpeg
from loader_server.decode.jpeg_header import END, Header
from loader_server.decode.orientation import stored_window, upright
from loader_server.decode.self_check import check_window_decoder
from loader_server.decode.whole import decode_whole, decoding
from loader_server.runtime.shared_memory import shared_zeros
from loader_server.sample.reader import TURNS, ImageReader, Pixels, Region, cut, shrunk

SCALED_ABOVE_PIXELS = 4_000_000
"""Scaled decoding changes pixels a little, so it is kept to photos where it saves much."""

_MARGIN = 2
"""Chroma is smoothed over this many pixels."""
_NARROWEST = 17
"""libjpeg does not smooth the chroma of a very narrow image."""

_valid_headers = shared_zeros((1 << 21,), np.uint64).data
"""Digests of headers that have passed `check_header`, each in the slot that it hashes to."""


def check_header(header: bytes) -> None:
    """Have Pillow decode one empty block, which finds whatever in the header would be fatal to libjpeg."""
    digest = xxhash.xxh3_64_intdigest(header)
    slot = digest % len(_valid_headers)
    if _valid_headers[slot] != digest:
        with decoding():
            Image.frombytes("RGB", (1, 1), header + END, "jpeg", "RGB", "")
        _valid_headers[slot] = digest


def with_margin(start: int, length: int, limit: int) -> tuple[int, int]:
    """The start and end of what must be decoded for a range to come out as in the whole image."""
    first, end = min(start - _MARGIN, limit - _NARROWEST), max(start + length + _MARGIN, _NARROWEST)
    return max(0, first), min(limit, end)


class Jpeg(ImageReader):
    def __init__(self, data: bytes, header: Header, orientation: int) -> None:
        self.data, self.header, self.orientation = data, header, orientation
        self.height, self.width = (header.height, header.width)[:: -1 if TURNS[orientation].transpose else 1]
        self.scalable = header.height * header.width > SCALED_ABOVE_PIXELS

    def read(self, window: Region, shrink: int = 1) -> Pixels:
        if self.orientation != 1:
            size = shrunk(self.height, shrink), shrunk(self.width, shrink)
            window = stored_window(window, *size, self.orientation)
        return upright(self._read_stored(window, shrink), self.orientation)

    def _read_stored(self, window: Region, shrink: int) -> Pixels:
        header = self.header
        if not (header.single_scan and check_window_decoder()):
            return cut(self.decode_with_pillow(shrink), window)
        check_header(header.resized(self.data, 1, 1))
        top, left, height, width = window
        first, end = with_margin(left, width, shrunk(header.width, shrink))
        pixels = libjpeg.decode(self.data, (top, first, height, end - first), shrink)
        return pixels[:, left - first : left - first + width]

    @property
    def decodes_in_place(self) -> bool:
        return self.orientation == 1 and self.header.single_scan and check_window_decoder()

    def whole_into(self, out: Pixels, shrink: int) -> None:
        if not self.decodes_in_place:
            return super().whole_into(out, shrink)
        check_header(self.header.resized(self.data, 1, 1))
        libjpeg.decode(
            self.data, (0, 0, shrunk(self.height, shrink), shrunk(self.width, shrink)), shrink, out
        )

    def decode_with_pillow(self, shrink: int) -> Pixels:
        return decode_whole(self.data, shrink)
