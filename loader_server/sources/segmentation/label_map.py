"""What the values or colours in a mask file mean."""

import re
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from loader_server.errors import ServerError
from loader_server.sample.mask import narrowest

MOST = 1 << 24
Label = Annotated[int, Field(gt=-MOST, lt=MOST)]
_UNLISTED = -MOST
_MAX_VALUE = 65535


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
