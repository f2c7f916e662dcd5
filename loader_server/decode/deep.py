"""The values in files of more than 8 bits. Pillow cuts deep colour to 8 bits, so OpenCV reads that."""

import re
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_server.decode.tiff import Layout
from loader_server.decode.whole import imdecode

_PNG_DEPTH_AT = 24
_J2K_START, _J2K_DEPTH_AT = b"\xff\x4f\xff\x51", 42
_NETPBM_TOP = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d+)){3}")


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def stored_bits(image: Image.Image, data: bytes, tiff: Layout | None) -> int:
    """For the formats that OpenCV reads at their full depth. 0 for the others."""
    if tiff:
        return tiff.bits if image.mode != "CMYK" else 0
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT]
    if image.format == "JPEG2000":
        return (data[data.index(_J2K_START) + _J2K_DEPTH_AT] & 0x7F) + 1
    if image.format == "PPM" and (header := _NETPBM_TOP.match(data)):
        return int(header[1]).bit_length()
    return 0


def by_opencv(data: bytes, tiff: Layout | None) -> NDArray[Any] | None:
    """Grey, RGB or RGBA, as stored. None if it cannot be read, or not without losing something."""
    if tiff and tiff.planar:
        return None
    values = imdecode(data, cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype == np.uint8:
        return None
    if values.ndim == 2:
        return values if not tiff or tiff.bands == 1 else None
    return values[..., (0, 0, 0, 1) if values.shape[2] == 2 else (2, 1, 0, 3)[: values.shape[2]]]
