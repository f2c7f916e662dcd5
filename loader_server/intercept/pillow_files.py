"""Opens a file for Pillow, and loads a JPEG or PNG without decoding it where that can wait.

Pillow must raise for a damaged file here, and not where the pixels are used. So decoding waits only for a file
that the cache knows to be sound, or a JPEG in which nothing can be fatal. Any other failure is left to Pillow.
"""

import contextlib
import io
import marshal
import os
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, features
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from loader_server.cache.entries import Key
from loader_server.cache.pixels import libraries
from loader_server.decode.jpeg import Jpeg, check_header
from loader_server.decode.jpeg_header import START, read_header
from loader_server.decode.self_check import check_window_decoder
from loader_server.decode.whole import decoding, open_image, stored_values
from loader_server.errors import BadSample
from loader_server.intercept.cached import (
    CachedImage,
    bytes_identity,
    file_identity,
    find_bytes,
    inside,
    is_active,
    is_settled,
    keep_bytes,
    key_of,
    leave_unread,
    note_key,
    open_regular,
    path_identity,
)
from loader_server.intercept.image import CHANNELS, Pending, blank, derived, make_lazy
from loader_server.intercept.patching import Function
from loader_server.intercept.session import current, sped_up
from loader_server.runtime.inputs import opens
from loader_server.runtime.inputs.reads import note_unread
from loader_server.sample.image import LazyImage
from loader_server.sample.reader import Decoded, ImageReader, Pixels, Region

_LIBRARY = f"{libraries()} {features.version('webp')} {marshal.version}"
_JPEG, _PNG = b"J", b"P"
_CHUNK = struct.Struct(">I4s")
_CRC_BYTES = 4
_RESTARTS, _END = range(0xD0, 0xD8), 0xD9
_SMALL_PIXELS = 32 * 32
"""Pillow decodes such an image about as fast as the cache finds it, and much faster than the cache keeps it."""
_latest_was_small = False
"""Then the next one most likely is too, and is not looked up before it is opened."""


class _Opened(NamedTuple):
    """What `Image.open` leaves on an image for `load`."""

    layout: tuple[Any, ...]
    version: int | None
    data: bytes | None
    """The contents, for a file in memory."""
    key: Key | None
    note: bytes | None
    """The cache has one for each file that was sound: a JPEG's attributes, or what follows a PNG's pixels."""
    attributes: bytes = b""


def open_file(original: Function, fp: Any, *args: Any, **kwargs: Any) -> Any:
    """`Image.open`. A JPEG's header is slow to parse, so its attributes come from the cache."""
    global _latest_was_small
    if not is_active():
        return original(fp, *args, **kwargs)
    by_name = isinstance(fp, (str, bytes, os.PathLike))
    file = None if _latest_was_small else open_regular(fp) if by_name else fp
    version, data, key, note = _identify(file, read=type(file) is io.BytesIO)
    image: Any
    if note and note.startswith(_JPEG) and args in ((), ("r",)) and not kwargs:
        image = _from_note(note)
        image.tile = [ImageFile._Tile(*image.tile)]
        image.fp, image.filename, image._exclusive_fp = file, os.fspath(fp) if by_name else "", by_name
    else:
        if by_name and file:  # Pillow opens it for itself.
            leave_unread(file)
            file.close()
        image = original(fp, *args, **kwargs)
        if by_name and version and version != file_identity(getattr(image, "fp", None)):
            return image
    if _latest_was_small := image.width * image.height <= _SMALL_PIXELS:
        return image
    if type(image) in (JpegImageFile, MpoImageFile, PngImageFile) and len(image.tile) == 1:
        attributes = _attributes(image) if current.cache and not note else b""
        image._opened = _Opened(_layout(image), version, data, key, note, attributes)
    elif type(image) is WebPImageFile and not image.is_animated:
        vars(image)["_webp_key"] = key if key and (data or is_settled(file)) else None
    return image


def find_jpeg_as_rgb(path: str) -> Image.Image | None:
    """What opening a JPEG and `convert("RGB")` give, if the cache knows the file. It is not opened."""
    if _latest_was_small or not (current.cache and is_active()):
        return None
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not (version := path_identity(path, status)):
        return None
    note = find_bytes(note_key(key := key_of(version, _LIBRARY)), bytes)
    if not (note and note.startswith(_JPEG)):
        return None
    image = _from_note(note)
    (width, height), mode = image.size, image.mode
    opens.report(path, "read")
    note_unread(status.st_size)
    source = CachedImage(key, height, width, lambda: _open(_read_again(path, version), mode))
    sped_up["Image.open"] += 1
    found = derived(image, Pending(LazyImage.of(source), blank(mode), source, key))
    return found if mode == "RGB" else found.convert("RGB")


def _from_note(note: bytes) -> Any:
    image = JpegImageFile.__new__(JpegImageFile)
    image.__dict__ = marshal.loads(note[len(_JPEG) :])
    Image._decompression_bomb_check(image.size)
    return image


def _identify(file: Any, read: bool) -> tuple[int | None, bytes | None, Key | None, bytes | None]:
    if getattr(file, "closed", False):
        return None, None, None, None
    version = file_identity(file)
    data = _whole(file) if read and not version else None
    identity = version or (bytes_identity(data) if data else None)
    key = key_of(identity, _LIBRARY) if identity else None
    return version, data, key, find_bytes(note_key(key), bytes) if key else None


def _layout(image: Any) -> tuple[Any, ...]:
    """It changes with `draft` and `seek`, and when people edit a tile to decode a part of a file."""
    return image.mode, image.size, tuple(image.tile), image.decoderconfig


def _attributes(image: Any) -> bytes:
    if type(image) is JpegImageFile:
        with contextlib.suppress(ValueError):  # Some resolutions have a class of their own.
            return _JPEG + marshal.dumps(vars(image) | {"fp": None, "_exif": None, "tile": (*image.tile[0],)})
    return b""


def load_lazily(image: Any) -> bool:
    """Leaves the image as Pillow's `load` would, or else untouched."""
    file, opened = image.fp, image.__dict__.pop("_opened", None)
    if not (opened and file and opened.layout == _layout(image) and image.mode in CHANNELS):
        return False
    is_png = image.format == "PNG"
    if (
        getattr(file, "closed", False)
        or image._im is not None
        or (is_png and image.png.im_n_frames is not None)
    ):
        return False
    _, version, data, key, note, attributes = opened
    if not version and (data is None or data != _whole(file)):
        (version, data, key, note), attributes = _identify(file, read=True), b""
    make: ImageReader | Callable[[], ImageReader]
    seconds = 0.0
    if note:
        if version:
            leave_unread(file)
        name, mode = file.name if version else "", image.mode
        make = lambda: _open(data or _read_again(name, version), mode)  # noqa: E731
    else:
        key = key if not version or is_settled(file) else None
        began, data = time.thread_time(), data or _whole(file)
        try:
            note, make = _PNG + _after_pixels(data) if is_png else attributes or b"-", _open(data, image.mode)
        except Exception:
            return False
        if (make.width, make.height) != image.size:
            return False
        seconds = time.thread_time() - began
        if key:
            keep_bytes(note_key(key), seconds, note)
    source = CachedImage(key, image.height, image.width, make, seconds)
    image.tile, image.readonly, image.map = [], 0, None
    make_lazy(image, Pending(LazyImage.of(source), blank(image.mode), source, key))
    if is_png:  # Text and EXIF may follow the pixels.
        image.fp = image.png.fp = io.BytesIO(note[len(_PNG) :])
        image._PngImageFile__idat = 0
        image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
    sped_up["Image.open"] += 1
    return True


def _whole(file: Any) -> bytes:
    if type(file) is io.BytesIO:
        return file.getvalue()
    file.seek(0)
    return bytes(file.read())


def _read_again(name: str, version: int | None) -> bytes:
    """No descriptor is held for this, since the user's code may keep any number of images."""
    with open(name, "rb") as file:
        if file_identity(file) != version:
            raise OSError(f"{os.fsdecode(name)} changed while its image was in use")
        return file.read()


def _open(data: bytes, mode: str) -> ImageReader:
    """Raises if Pillow might."""
    current.counts.misses += 1
    with inside:
        jpeg = _sound_jpeg(data) if data.startswith(START) else None
        if jpeg and jpeg.header.components == CHANNELS[mode]:
            return jpeg if mode == "RGB" else _Grey(jpeg)
        with decoding():
            image = open_image(data)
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
