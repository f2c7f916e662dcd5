"""From a mask file's bytes to class numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_server.decode.formats import check_size
from loader_server.decode.orientation import read_orientation, upright
from loader_server.decode.whole import decoding, open_image, to_rgb
from loader_server.errors import ServerError
from loader_server.sample.mask import Mask, narrowest
from loader_server.sources.segmentation.label_map import MOST, LabelMap


@dataclass(frozen=True)
class MaskReader:
    """The text of its errors continues a sentence that starts with the mask's name."""

    label_map: LabelMap | None
    ignore: int
    apply_exif: bool | None
    """None if the datasets that share these masks disagree."""
    max_pixels: int

    def __call__(self, data: bytes) -> Mask:
        with decoding():
            image = open_image(data)
            check_size(image.height, image.width, self.max_pixels)
            image.load()
        if image.format == "JPEG" and not self.label_map:
            raise ServerError(
                "is a JPEG, which blurs class numbers. Save the masks as PNG, or give ranges of values, such "
                "as `label_map: {0-127: 0, 128-255: 1}`."
            )
        values = _colours(image) if self.label_map and self.label_map.by_colour else _numbers(image)
        if self.label_map:
            values = self.label_map(values)
        elif values.dtype != np.uint8 or not 0 <= self.ignore <= 255:
            values = narrowest(values.astype(np.int32), self.ignore)
        orientation = read_orientation(image.info.get("exif"))
        if orientation != 1 and self.apply_exif is None:
            raise ServerError("has an EXIF orientation. Give the datasets that use it the same `exif:`.")
        return Mask(upright(values, orientation if self.apply_exif else 1), self.ignore)


def _colours(image: Image.Image) -> NDArray[Any]:
    red, green, blue = np.moveaxis(to_rgb(image), 2, 0).astype(np.int32, order="C")
    packed: NDArray[np.int32] = red << 16 | green << 8 | blue
    return packed


def _numbers(image: Image.Image) -> NDArray[Any]:
    values = np.asarray(image)
    if values.ndim == 3:
        return _only_plane(values, image.mode)
    if image.mode == "1":
        return values.astype(np.uint8)
    if image.mode in ("F", "I") and not (np.abs(values).max() < MOST and (values == np.floor(values)).all()):
        raise ServerError(f"holds values that are not whole numbers below {MOST:,}, so they name no classes.")
    return values if values.dtype == np.uint8 else values.astype(np.int32)


def _only_plane(values: NDArray[Any], mode: str) -> NDArray[Any]:
    """Numbers saved as grey in a colour file are still numbers."""
    first, *others = np.moveaxis(values, 2, 0)
    if mode.endswith("A") and np.ptp(others.pop()) and not np.ptp(first):
        raise ServerError("is drawn in its alpha channel alone. Save that channel as a grey PNG.")
    for plane in others:
        if (differs := plane != first).any():
            colour = bytes(values[differs][0, :3]).hex()
            raise ServerError(
                "holds colours, not class numbers. Say which class each is, such as "
                f'`label_map: {{"#000000": 0, "#{colour}": 1}}`.'
            )
    return np.ascontiguousarray(first)
