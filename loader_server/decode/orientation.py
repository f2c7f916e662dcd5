"""EXIF orientation: how stored pixels must be turned to stand upright."""

import warnings
from typing import cast

import cv2
from PIL import ExifTags, Image

from loader_server.sample.reader import TURNS, Pixels, Region

_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
"""OpenCV's code for flipping the rows, the columns, or both."""


def read_orientation(exif: bytes | None) -> int:
    """Damaged EXIF counts as upright: it is no reason to lose a good image."""
    if not exif:
        return 1
    try:
        with warnings.catch_warnings(action="ignore"):
            tags = Image.Exif()
            tags.load(exif)
            value = tags.get(ExifTags.Base.Orientation, 1)
        return int(value) if value in TURNS else 1
    except Exception:
        return 1


def stored_window(window: Region, height: int, width: int, orientation: int) -> Region:
    """Where a window of the upright image, which is `height` by `width`, lies in the stored one."""
    top, left, rows, columns = window
    turn = TURNS[orientation]
    if turn.flip_rows:
        top = height - top - rows
    if turn.flip_columns:
        left = width - left - columns
    return (left, top, columns, rows) if turn.transpose else (top, left, rows, columns)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    turn = TURNS[orientation]
    if turn.transpose:
        pixels = cast(Pixels, cv2.transpose(pixels))
    if turn.flip_rows or turn.flip_columns:
        pixels = cast(Pixels, cv2.flip(pixels, _FLIP_CODES[turn.flip_rows, turn.flip_columns]))
    return pixels
