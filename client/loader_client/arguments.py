"""Checks of what the user passes to a RemoteDataset."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from loader_protocol.messages import MAX_BUCKETS, MAX_INDEX, ParamValue

_LONGEST_LIST = 64
"""What a request can carry. The server has a lower limit."""


def integer(name: str, value: int, least: int, most: int) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return operator.index(value)


def bucket_sizes(buckets: Iterable[Any]) -> list[tuple[int, int]]:
    given = list(buckets)
    if not 0 < len(given) <= MAX_BUCKETS or any(np.shape(size) != (2,) for size in given):
        raise ValueError(f"buckets must be 1 to {MAX_BUCKETS} pairs of (height, width), not {given!r:.80}.")
    sides = [[integer("A bucket's side", side, 1, MAX_INDEX) for side in size] for size in given]
    return list(dict.fromkeys((height, width) for height, width in sides))


def param_value(name: str, value: object) -> ParamValue:
    """Plain Python numbers, also for NumPy's and torch's."""
    value = _plain(value)
    numbers = [_plain(item) for item in value] if isinstance(value, list | tuple) else [value]
    if not 0 < len(numbers) <= _LONGEST_LIST or not all(map(_is_number, numbers)):
        raise ValueError(f"{name} must be a finite number or a short list of them, not {value!r:.80}.")
    return numbers if isinstance(value, list | tuple) else numbers[0]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_number(value: Any) -> bool:
    return abs(value) < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)
