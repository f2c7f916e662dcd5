"""A JPEG rewritten so that a crop decodes only the tiles that it touches.

Huffman decoding must otherwise run from the top of the file. The rewrite is lossless: it puts a restart marker
after every few MCUs, and each run between two markers is a tile that decodes on its own. To read a window,
its tiles are joined under the original header into a small JPEG.

A record is `_FACTS`, the offset of each tile and of the end as uint32, and the rewritten file.
"""

import struct

import numpy as np

from loader_server.decode import libjpeg
from loader_server.decode.jpeg import Jpeg, StoredJpeg, with_margin
from loader_server.decode.jpeg_header import END, Header, read_header
from loader_server.decode.orientation import read_orientation
from loader_server.decode.self_check import check_window_decoder
from loader_server.sample.reader import Pixels, Region, shrunk

_FACTS = struct.Struct("<HHHHHxxII")
"""Height, width, orientation, a tile's height and width, and the header's `size_at` and `scan_at`."""
_TILE_MCUS = 4
_ACROSS = 16
"""Wide photos get wider tiles, up to about this many a row."""
MIN_WIDTH = 32
"""Narrower images gain nothing, and libjpeg treats their chroma differently once they are padded."""
_MAX_WIDTH = 65_500
_FIRST_RESTART = 0xD0


def build(image_reader: Jpeg) -> bytes | None:
    """The record for a photo, or None if it must be served the ordinary way."""
    header = image_reader.header
    if not check_window_decoder() or header.components not in (1, 3) or header.width < MIN_WIDTH:
        return None
    original = image_reader.decode_with_pillow(1)  # Also shows that nothing in the file is fatal to libjpeg.
    interval = max(_TILE_MCUS * 8 // header.mcu_width, header.width // header.mcu_width // _ACROSS, 1)
    tile_width = interval * header.mcu_width
    across, down = shrunk(header.width, tile_width), shrunk(header.height, header.mcu_height)
    if across * tile_width > _MAX_WIDTH:
        return None
    rewritten = libjpeg.add_restarts(image_reader.data, interval, across * tile_width)
    if rewritten is None:
        return None
    new = read_header(rewritten)
    scan = np.frombuffer(rewritten, np.uint8, offset=new.scan_at)
    escapes = np.flatnonzero(scan[:-1] == 0xFF)
    offsets = np.append(0, escapes[scan[escapes + 1] != 0] + 2) + new.scan_at
    if len(offsets) != across * down + 1:
        return None
    facts = (header.height, header.width, read_orientation(header.exif), header.mcu_height, tile_width)
    record = _FACTS.pack(*facts, new.size_at, new.scan_at) + offsets.astype("<u4").tobytes() + rewritten
    # A progressive file with scans missing is smoothed by the decoder, and its rewrite would not be.
    return record if np.array_equal(Tiled(record, apply_exif=False).whole(), original) else None


class Tiled(StoredJpeg):
    def __init__(self, record: bytes | memoryview, apply_exif: bool) -> None:
        height, width, orientation, tile_height, tile_width, size_at, scan_at = _FACTS.unpack_from(record)
        super().__init__(height, width, orientation if apply_exif else 1)
        self._header = Header(height, width, 0, tile_height, tile_width, size_at, scan_at, True, None)
        down, across = shrunk(height, tile_height), shrunk(width, tile_width)
        # A row has one more offset than tiles: its end, which is the start of the next row.
        self._offsets = np.ndarray((down, across + 1), "<u4", record, _FACTS.size, (4 * across, 4))
        self._file = memoryview(record)[_FACTS.size + 4 * (down * across + 1) :]

    def _read_stored(self, window: Region, shrink: int, channels: int) -> Pixels:
        header = self._header
        top, left, height, width = window
        tile_height, tile_width = header.mcu_height // shrink, header.mcu_width // shrink
        y0, y1 = with_margin(top, height, shrunk(header.height, shrink))
        x0, x1 = with_margin(left, width, shrunk(header.width, shrink))
        row, column = y0 // tile_height, x0 // tile_width
        offsets = self._offsets[row : shrunk(y1, tile_height), column : shrunk(x1, tile_width) + 1]
        rows, columns = offsets.shape[0], offsets.shape[1] - 1
        true_height = min(rows * header.mcu_height, header.height - row * header.mcu_height)
        file, starts, stops = self._file, offsets[:, 0].tolist(), offsets[:, -1].tolist()
        start = header.resized(file, true_height, columns * header.mcu_width)
        joined = bytearray().join([start, *map(file.__getitem__, map(slice, starts, stops))])
        markers = (offsets[:, 1:] - offsets[:, :-1]).cumsum(dtype=np.intp) + (header.scan_at - 1)
        np.frombuffer(joined, np.uint8)[markers] = _FIRST_RESTART + (np.arange(len(markers)) & 7)
        joined[-2:] = END
        inside = (top - row * tile_height, x0 - column * tile_width, height, x1 - x0)
        return libjpeg.decode(bytes(joined), inside, shrink, channels)[:, left - x0 : left - x0 + width]
