"""From a mask file's bytes, values or colours to class numbers."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from loader_server.decode.formats import open_sized
from loader_server.decode.orientation import orientation_of, upright
from loader_server.decode.whole import decoding, stored_values, to_rgb
from loader_server.errors import BadSample, ServerError
from loader_server.sample.field import check_same_size
from loader_server.sample.mask import Mask, narrowest
from loader_server.sources.base import Context, EncodedSource, SourceSpec, blaming_file

MOST = 1 << 24
Label = Annotated[int, Field(gt=-MOST, lt=MOST)]
_UNLISTED = -MOST
_MAX_VALUE = 65535
_FEWEST_LOOKS, _MOST_LOOKS = 8, 200
"""How many masks are read at the start: to find early what is wrong with all, and to call a set binary."""


def _normalised(entries: object) -> object:
    if not isinstance(entries, dict):
        return entries
    keys = [_key(key) for key in entries]
    if len(set(keys)) < len(keys):
        raise ValueError(f"{max(keys, key=keys.count)} is listed twice.")
    if len({key[0] == "#" for key in keys if key != "others"}) > 1:
        raise ValueError("should list colours or numbers, not both.")
    for key, label in zip(keys, entries.values(), strict=True):
        if label not in ("keep", "ignore") and not re.fullmatch(r"-?\d{1,7}", str(label)):
            raise ValueError(f"{key} should become a class number, `ignore` or `keep`, not {label!r:.80}.")
        if label == "keep" and any(other[0] == "#" for other in keys):
            raise ValueError("a colour cannot be kept. Give it a class number, or `ignore`.")
    return dict(zip(keys, entries.values(), strict=True))


def _key(key: object) -> str:
    text = re.sub(r"[\s()\[\]]", "", str(key)).lower()
    numbers = [int(digits) for digits in re.findall(r"\d{1,6}", text)]
    if text == "others" or re.fullmatch(r"#[0-9a-f]{6}", text):
        return text
    if re.fullmatch(r"\d+,\d+,\d+", text) and len(numbers) == 3 and max(numbers) <= 255:
        return "#" + bytes(numbers).hex()
    if re.fullmatch(r"\d{1,5}(-\d{1,5})?", text) and numbers[0] <= numbers[-1] <= _MAX_VALUE:
        return "-".join(map(str, numbers))
    raise ValueError(
        f'{key!r:.80} should be a number up to {_MAX_VALUE}, a range such as 128-255, a colour such as "#ff8000" '
        'or "255,128,0", or `others`.'
    )


Entries = Annotated[dict[str, Label | Literal["keep", "ignore"]], BeforeValidator(_normalised)]


class LabelMap:
    """Takes a mask's numbers, or its colours packed as 0xRRGGBB, to class numbers."""

    def __init__(self, entries: Entries, ignore: int) -> None:
        self._ignore = ignore
        labels = {key: ignore if label == "ignore" else label for key, label in entries.items()}
        others = labels.pop("others", _UNLISTED)
        self.by_colour = any(key[0] == "#" for key in labels)
        if self.by_colour:
            colours = sorted(labels)
            self._colours = np.array([*(int(key[1:], 16) for key in colours), MOST], np.int32)
            self._table = np.array([*(labels[key] for key in colours), others], np.int32)
            return
        values = np.arange(_MAX_VALUE + 2, dtype=np.int32)  # The last stands for all that are larger.
        self._table = values.copy() if others == "keep" else np.full_like(values, others)
        self._table[-1] = _UNLISTED if others == "keep" else others
        if others == _UNLISTED:  # These two can mean only themselves.
            for value in {ignore, *([] if 0 in labels.values() else [0])}:
                self._table[values == value] = value
        for key, label in sorted(labels.items(), key=lambda item: "-" not in item[0]):
            span = slice(int(key.partition("-")[0]), int(key.rpartition("-")[2]) + 1)
            self._table[span] = values[span] if label == "keep" else label

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        places = values
        if self.by_colour:
            places = np.searchsorted(self._colours, values)
            places[self._colours[places] != values] = len(self._table) - 1
        labels = self._table.take(places, mode="clip")
        if labels.min() == _UNLISTED:
            odd = int(values.flat[labels.argmin()])
            what = f'colour "#{odd:06x}"' if self.by_colour else f"value {odd}"
            raise ServerError(
                f"holds the {what}, which label_map does not list. Add it, or say what all others become, "
                "such as `others: ignore`."
            )
        return narrowest(labels, self._ignore)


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
            image = open_sized(data, self.max_pixels)
            by_colour = self.label_map and self.label_map.by_colour
            values = to_rgb(image, data) if by_colour else stored_values(image, data)
        if image.format == "JPEG" and not self.label_map:
            raise ServerError(
                "is a JPEG, which blurs class numbers. Save the masks as PNG, or give ranges of values, such "
                "as `label_map: {0-127: 0, 128-255: 1}`."
            )
        values = _colours(values) if by_colour else _numbers(values, image.mode)
        if self.label_map:
            values = self.label_map(values)
        elif values.dtype != np.uint8 or not 0 <= self.ignore <= 255:
            values = narrowest(values.astype(np.int32), self.ignore)
        orientation = 1 if image.format == "TIFF" else orientation_of(image)
        if orientation != 1 and self.apply_exif is None:
            raise ServerError("has an EXIF orientation. Give the datasets that use it the same `exif:`.")
        return Mask(upright(values, orientation if self.apply_exif else 1), self.ignore)


def mask_reader(entries: Entries | None, ignore: int, spec: SourceSpec, context: Context) -> MaskReader:
    """One that suits every dataset with this source."""
    options = [context.datasets[name] for name, other in context.specs.items() if spec.same_as(other)]
    exif = {option.exif == "apply" for option in options}
    return MaskReader(
        LabelMap(entries, ignore) if entries else None,
        ignore,
        exif.pop() if len(exif) == 1 else None,
        max(option.max_pixels for option in options),
    )


@dataclass(frozen=True)
class MaskFiles:
    files: EncodedSource
    reader: MaskReader

    def read(self, index: int, height: int, width: int) -> Mask:
        name = self.files.name(index)
        with blaming_file(f"has the mask {name}"):
            mask = self.reader(self.files.read_bytes(index))
        check_same_size((height, width), mask.values.shape, f"its mask {name} is")
        return mask

    def look(self) -> set[int]:
        """Refuse what would fail on every sample, and masks in which 255 may be a class and not `ignore`.

        Gives the labels in the first few masks.
        """
        seen: set[int] = set()
        unclear, white = self.reader.label_map is None, False
        for count, index in enumerate(np.random.default_rng(0).permutation(self.files.size)):
            if count >= _FEWEST_LOOKS and (not unclear or (white and count >= _MOST_LOOKS)):
                break
            try:
                values = self.reader(self.files.read_bytes(int(index))).values
            except (BadSample, OSError):  # That is reported when the sample is asked for.
                continue
            except ServerError as error:
                raise ServerError(f"{self.files.name(int(index))} {error}") from None
            if count < _FEWEST_LOOKS:
                seen.update(np.unique(values).tolist())
            whites = values == 255
            unclear, white = unclear and not values[~whites].any(), white or bool(whites.any())
        if unclear and white:
            raise ServerError(
                f"masks such as {self.files.name(0)} hold only 0 and 255, and a loss may skip 255. If it is the "
                "object, add `label_map: {0: 0, 255: 1}`; if it is to be skipped, `label_map: {255: ignore}`."
            )
        return seen


def _colours(pixels: NDArray[Any]) -> NDArray[Any]:
    red, green, blue = np.moveaxis(pixels, 2, 0).astype(np.int32, order="C")
    packed: NDArray[np.int32] = red << 16 | green << 8 | blue
    return packed


def _numbers(values: NDArray[Any], mode: str) -> NDArray[Any]:
    if values.ndim == 3:
        return _only_plane(values, mode)
    if mode == "1":
        return values.astype(np.uint8)
    if mode in ("F", "I") and not (np.abs(values).max() < MOST and (values == np.floor(values)).all()):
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
