"""EXIF orientation: how stored pixels must be turned to stand upright."""

import contextlib
import re
import warnings
from typing import cast

import cv2
from PIL import ExifTags, Image

from loader_server.sample.reader import TURNS, Pixels, Region

_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
"""OpenCV's code for flipping the rows, the columns, or both."""
_UNDO = {6: 8, 8: 6}
"""Every other orientation undoes itself."""
_IN_XMP = re.compile(rb"tiff:Orientation(?:=[\"']|>)([1-8])")


def read_orientation(exif: bytes | None, xmp: object = None) -> int:
    """XMP counts where EXIF is silent. Damaged EXIF counts as upright: it is no reason to lose a good image."""
    try:
        value = None
        if exif:
            with warnings.catch_warnings(action="ignore"):
                tags = Image.Exif()
                tags.load(exif)
                value = tags.get(ExifTags.Base.Orientation)
        if value is None and isinstance(xmp, bytes) and (found := _IN_XMP.search(xmp)):
            value = int(found[1])
        return int(value) if value in TURNS else 1
    except Exception:
        return 1


def orientation_of(image: Image.Image) -> int:
    """What is left to do once its pixels have been read. Pillow's `getexif` would decode a PNG again."""
    info = image.info
    exif, xmp = info.get("exif"), info.get("xmp") or info.get("XML:com.adobe.xmp")
    if not exif and (text := info.get("Raw profile type exif")):  # As ImageMagick writes it into a PNG.
        with contextlib.suppress(ValueError):
            exif = bytes.fromhex("".join(text.split("\n")[3:]))
    return read_orientation(exif, xmp.encode() if isinstance(xmp, str) else xmp)


def stored_window(window: Region, height: int, width: int, orientation: int) -> Region:
    """Where a window of the upright image, which is `height` by `width`, lies in the stored one."""
    top, left, rows, columns = window
    turn = TURNS[orientation]
    if turn.flip_rows:
        top = height - top - rows
    if turn.flip_columns:
        left = width - left - columns
    return (left, top, columns, rows) if turn.transpose else (top, left, rows, columns)


def undone(pixels: Pixels, orientation: int) -> Pixels:
    """The stored pixels, given the upright ones."""
    return upright(pixels, _UNDO.get(orientation, orientation)) if orientation in TURNS else pixels


def upright(pixels: Pixels, orientation: int) -> Pixels:
    turn = TURNS[orientation]
    if turn.transpose:
        pixels = cast(Pixels, cv2.transpose(pixels))
    if turn.flip_rows or turn.flip_columns:
        pixels = cast(Pixels, cv2.flip(pixels, _FLIP_CODES[turn.flip_rows, turn.flip_columns]))
    return pixels
