"""What a TIFF holds besides one picture: further bands and pages, and numbers that Pillow does not read."""

import struct
import warnings
from typing import NamedTuple

from PIL import ExifTags
from PIL import TiffImagePlugin as tags

from loader_server.decode.orientation import read_orientation
from loader_server.decode.whole import InMemory

_MAX_PAGES = 1000
_SUBFILE_TYPE, _IS_REDUCED_OR_MASK = 254, 0b101
_COLOUR_BANDS = {0: 1, 1: 1, 3: 1, 5: 4}
"""By photometric interpretation: two kinds of grey, palette and CMYK. The others have three."""
_ALPHAS = (1, 2, 999)


class Layout(NamedTuple):
    height: int
    width: int
    bands: int
    colour_bands: int
    has_alpha: bool
    bits: int
    number: str
    """Such as "16-bit signed"."""
    planar: bool
    orientation: int
    pages: int
    """Thumbnails and the smaller levels of a pyramid are not counted."""

    @property
    def has_further_bands(self) -> bool:
        return self.bands > self.colour_bands + self.has_alpha


def read_layout(data: bytes) -> Layout | None:
    """None if it is no TIFF, or its first directory is damaged."""
    if not data.startswith(tuple(tags.PREFIXES)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _layout(data)
    except (KeyError, ValueError, TypeError, IndexError, OverflowError, SyntaxError, struct.error):
        return None


def _layout(data: bytes) -> Layout:
    first, *others = _directories(data)
    height, width = int(first[tags.IMAGELENGTH]), int(first[tags.IMAGEWIDTH])
    pages = 1 + sum(
        not page.get(_SUBFILE_TYPE, 0) & _IS_REDUCED_OR_MASK
        and 4 * page.get(tags.IMAGELENGTH, 0) * page.get(tags.IMAGEWIDTH, 0) > 1.1 * height * width
        for page in others
    )
    bands, bits = first.get(tags.SAMPLESPERPIXEL, 1), first.get(tags.BITSPERSAMPLE, (1,))[0]
    colour_bands = min(bands, _COLOUR_BANDS.get(first.get(tags.PHOTOMETRIC_INTERPRETATION, 1), 3))
    has_alpha = bands > colour_bands and first.get(tags.EXTRASAMPLES, _ALPHAS)[0] in _ALPHAS
    kind = {1: "", 2: " signed", 3: " float"}.get(first.get(tags.SAMPLEFORMAT, (1,))[0], " complex")
    planar = bands > 1 and first.get(tags.PLANAR_CONFIGURATION) == 2
    turn = first.get(ExifTags.Base.Orientation) or read_orientation(None, first.get(tags.XMP))
    return Layout(
        height, width, bands, colour_bands, has_alpha, bits, f"{bits}-bit{kind}", planar, turn, pages
    )


def _directories(data: bytes) -> list[tags.ImageFileDirectory_v2]:
    header, file = data[: 16 if data[2] == 43 else 8], InMemory(data)
    found: dict[int, tags.ImageFileDirectory_v2] = {}
    offset = tags.ImageFileDirectory_v2(header).next
    while offset and offset not in found and offset < len(data) and len(found) < _MAX_PAGES:
        found[offset] = directory = tags.ImageFileDirectory_v2(header)
        file.seek(offset)
        directory.load(file)
        offset = directory.next
    return list(found.values())
