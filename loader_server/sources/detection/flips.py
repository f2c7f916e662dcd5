"""Which keypoints swap places when an image is mirrored."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.keypoints import UNKNOWN

Pairs = Sequence[tuple[int | str, int | str]]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def partner_table(names: Sequence[Sequence[str]], count: int, pairs: Pairs | None) -> NDArray[np.int16]:
    """For each label's list of keypoint names, a row of `count` partners. Stated pairs override the names."""
    for end in (end for pair in pairs or () for end in pair):
        if not (any(end in each for each in names) if isinstance(end, str) else 0 <= end < count):
            raise ServerError(f"`flip_pairs` has {end!r}, which is no keypoint's name or number from 0 on.")
    table = np.tile(np.arange(count, dtype=np.int16), (len(names), 1))
    for row, own in zip(table, names, strict=True):
        if pairs is not None:
            _swap(row, own, pairs)
        elif (len(own) or count) > 1:
            row[: len(own) or count] = _by_name(own) or UNKNOWN
    return table


def _swap(row: NDArray[np.int16], names: Sequence[str], pairs: Pairs) -> None:
    for pair in pairs:
        ends = [names.index(end) if end in names else end for end in pair]
        numbers = [end for end in ends if isinstance(end, int) and end < (len(names) or len(row))]
        if len(numbers) == 2 and row[numbers[0]] != numbers[1]:
            if row[numbers].tolist() != numbers:
                raise ServerError(f"`flip_pairs` gives one of {list(pair)} two partners.")
            row[numbers] = numbers[::-1]


def _by_name(names: Sequence[str]) -> list[int] | None:
    """Names without any side may be numbers or in another language, so they settle nothing."""
    for keys in [tuple(map(str.lower, _WORD.findall(name))) for name in names], list(map(_run_on, names)):
        numbers = {key: number for number, key in enumerate(keys)}
        found = [numbers.get(tuple(_OTHER_SIDE.get(word, word) for word in key), UNKNOWN) for key in keys]
        if len(numbers) == len(keys) and UNKNOWN not in found and found != sorted(found):
            return found
    return None


def _run_on(name: str) -> tuple[str, ...]:
    """The parts of a name such as `lefteye`."""
    return tuple(re.split("(left|right)", name.lower()))
