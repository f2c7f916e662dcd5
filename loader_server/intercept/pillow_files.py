"""Loads a JPEG or PNG that Pillow has opened, without decoding it where that can wait.

Pillow must raise for a damaged file here, and not where the pixels are used. So decoding waits only for a file
that the cache knows to be sound, or a JPEG in which nothing can be fatal. Any other failure is left to Pillow.
"""

import io
import os
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
from PIL import features
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile

from loader_server.decode.jpeg import Jpeg, check_header
from loader_server.decode.jpeg_header import read_header
from loader_server.decode.self_check import check_window_decoder
from loader_server.decode.whole import decoding, open_image, stored_values
from loader_server.errors import BadSample
from loader_server.intercept.cached import (
    CachedImage,
    bytes_identity,
    file_identity,
    find_bytes,
    inside,
    is_settled,
    keep_bytes,
    key_of,
)
from loader_server.intercept.image import CHANNELS, Pending, blank, make_lazy
from loader_server.intercept.session import current, sped_up
from loader_server.runtime.inputs.reads import note_unread
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, ImageReader, Pixels, Region

_LIBRARY = f"Pillow {PIL.__version__} {features.version('libjpeg_turbo') or features.version('jpg')}"
_CHUNK = struct.Struct(">I4s")
_CRC_BYTES = 4
_RESTARTS, _END = range(0xD0, 0xD8), 0xD9


def load_lazily(image: Any) -> bool:
    """Leaves the image as Pillow's `load` would, or else untouched."""
    file = image.fp
    if not _is_untouched(image) or not file or getattr(file, "closed", False):
        return False
    version = file_identity(file)
    data = None if version else _whole(file)
    identity = version or bytes_identity(data)
    # People edit a tile to decode a part of a file.
    layout = type(image), image.mode, image.size, tuple(image.tile[0])
    key = key_of(_LIBRARY, identity, layout) if identity else None
    # Whatever is kept under this key says that the file is sound.
    tail = find_bytes(key_of(key), bytes) if key else None
    make: ImageReader | Callable[[], ImageReader]
    if tail is not None:
        name = file.name if version else ""
        if version:
            note_unread(os.fstat(file.fileno()).st_size - getattr(file, "raw", file).tell())
        make = lambda: _open(data or _read_again(name, version), layout)  # noqa: E731
    else:
        key = key if not version or is_settled(file) else None
        data = data or _whole(file)
        try:
            tail, reader = _after_pixels(data) if type(image) is PngImageFile else b"-", _open(data, layout)
        except Exception:
            return False
        make = reader
        if key:
            keep_bytes(key_of(key), tail)
    source = CachedImage(key, image.height, image.width, make)
    image.tile, image.readonly, image.map = [], 0, None
    make_lazy(image, Pending(LazyImage.of(source), blank(image.mode), source, key))
    if image.format == "PNG":  # Text and EXIF may follow the pixels.
        image.fp = image.png.fp = io.BytesIO(tail)
        image._PngImageFile__idat = 0
        image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
    sped_up["Image.open"] += 1
    return True


def _is_untouched(image: Any) -> bool:
    """One frame of a known kind, with no `draft` and no buffer to decode into."""
    kind = type(image)
    known = kind is JpegImageFile or (kind is MpoImageFile and not image.tell())
    known = known or (kind is PngImageFile and image.png and image.png.im_n_frames is None)
    fresh = len(image.tile) == 1 and not image.decoderconfig and image.__dict__.get("_im", True) is None
    return bool(known and fresh and image.mode in CHANNELS)


def _whole(file: Any) -> bytes:
    file.seek(0)
    return bytes(file.read())


def _read_again(name: str, version: bytes | None) -> bytes:
    """No descriptor is held for this, since the user's code may keep any number of images."""
    with open(name, "rb") as file:
        if file_identity(file) != version:
            raise OSError(f"{os.fsdecode(name)} changed while its image was in use")
        return file.read()


def _open(data: bytes, layout: tuple[Any, ...]) -> ImageReader:
    """Raises if Pillow might."""
    kind, mode, size, tile = layout
    current.counts.misses += 1
    with inside:
        whole = tile[1] in (None, (0, 0, *size)) and tile[2:] == (0, (mode, ""))
        jpeg = _sound_jpeg(data) if whole and kind is not PngImageFile else None
        if jpeg and (jpeg.width, jpeg.height, jpeg.header.components) == (*size, CHANNELS[mode]):
            return jpeg if mode == "RGB" else _Grey(jpeg)
        with decoding():
            image: Any = open_image(data)
            if (type(image), image.mode, image.size, tuple(image.tile[0])) != layout:
                raise ValueError("The image was changed before it was loaded.")
            values = stored_values(image, data)
        return Decoded(values.view(np.uint8).reshape(image.height, image.width, -1))


def _sound_jpeg(data: bytes) -> Jpeg | None:
    """A file of one scan, with a valid header, and no marker but restarts before its end."""
    try:
        header = read_header(data)
        if not (header.single_scan and check_window_decoder()):
            return None
        check_header(header.resized(data, 1, 1))
    except BadSample:
        return None
    scan = np.frombuffer(data, np.uint8, offset=header.scan_at)
    markers = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1]
    markers = markers[markers != 0].tobytes().partition(bytes([_END]))
    in_turn = bytes(_RESTARTS) * (len(markers[0]) // len(_RESTARTS) + 1)
    return Jpeg(data, header, 1) if markers[1] and in_turn.startswith(markers[0]) else None


class _Grey(ImageReader):
    def __init__(self, jpeg: Jpeg) -> None:
        self.height, self.width, self._jpeg = jpeg.height, jpeg.width, jpeg

    def read(self, region: Region, shrink: int = 1) -> Pixels:
        return np.ascontiguousarray(self._jpeg.read(region)[..., :1])


def _after_pixels(data: bytes) -> bytes:
    """What follows the data of a PNG's last IDAT chunk."""
    at, end = 8, 0
    while at + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, at)
        if end and name != b"IDAT":
            break
        at += _CHUNK.size + length + _CRC_BYTES
        end = at if name == b"IDAT" else 0
    if not 0 < end <= len(data):
        raise ValueError("The file is cut short.")
    return data[end - _CRC_BYTES :]
