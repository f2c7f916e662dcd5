"""Reads a YOLO label file: a line for each object, with its class and fractions of the image's sides."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loader_server.sources.detection.categories import MAX_LABEL

PoseShape = tuple[int, int]
"""How many keypoints an object has, and whether each is 2 numbers or 3."""

_LOWEST, _HIGHEST = -0.5, 1.5
"""Tools let shapes hang over the edge. Anything further out is in another unit."""
_SEPARATORS = str.maketrans(";,", "  ")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


class BadLine(ValueError):
    """Its text goes on from the file's name."""


class Row(NamedTuple):
    category: int
    corners: tuple[float, float, float, float]
    polygon: list[float]
    points: list[float]
    """x, y and visibility for each keypoint."""
    has_confidence: bool


class Layout(NamedTuple):
    """What a dataset's lines must be like."""

    pose: PoseShape | None
    class_count: int | None
    needs_polygons: bool

    def rows(self, data: bytes) -> list[Row]:
        rows = []
        for number, numbers in _lines(data):
            try:
                rows.append(self._row(numbers))
            except ValueError as error:
                raise BadLine(f"line {number}: {error}") from None
        return rows

    def _row(self, numbers: list[float]) -> Row:
        category, count = int(numbers[0]), len(numbers)
        if category != numbers[0] or not 0 <= category < MAX_LABEL:
            raise ValueError(f"it starts with {numbers[0]:g}, not with a class's number from 0 on")
        if self.class_count is not None and category >= self.class_count:
            raise ValueError(
                f"it has the class {category}, but only 0 to {self.class_count - 1} are named in `classes`"
            )
        if count > 6 and not self.pose:
            return _polygon(category, numbers[1:])
        end = 5 + math.prod(self.pose) if self.pose and count > 6 else 5
        if count not in (end, end + 1):
            rest = f", and {self.pose[0]} keypoints of {self.pose[1]} numbers" if self.pose else ""
            raise ValueError(
                f"it has {count} numbers, not a class, x and y of the centre, width and height{rest}"
            )
        if count > end and not 0 <= numbers[end] <= 1:
            raise ValueError(
                f"its last number, {numbers[end]:g}, is one too many, and is no confidence from 0 to 1"
            )
        _check_range(box := numbers[1:5])
        x, y, width, height = box
        if width < 0 or height < 0:
            raise ValueError("its width or height is negative")
        if self.needs_polygons:
            raise ValueError("it has a box, and `masks: true` needs a polygon")
        points = _points(numbers[5:end], *self.pose) if self.pose else []
        return Row(
            category, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), [], points, count > end
        )


def _polygon(category: int, numbers: list[float]) -> Row:
    if len(numbers) % 2:
        raise ValueError(
            f"its {len(numbers)} numbers after the class are neither a box nor a polygon's pairs of x and y. If "
            "they are a box and keypoints, say how many with `kpt_shape`, such as [17, 3]"
        )
    _check_range(numbers)
    xs, ys = numbers[::2], numbers[1::2]
    return Row(category, (min(xs), min(ys), max(xs), max(ys)), numbers, [], False)


def _points(numbers: list[float], count: int, each: int) -> list[float]:
    points: list[float] = []
    for start in range(0, len(numbers), each):
        x, y = numbers[start : start + 2]
        visibility = numbers[start + 2] if each == 3 else 2 * (min(x, y) >= 0 and max(x, y) > 0)
        if visibility not in (0, 1, 2):
            raise ValueError(f"a keypoint's visibility is {visibility:g}, not 0, 1 or 2")
        if visibility:
            _check_range([x, y])
        points += x, y, visibility
    return points or [0.0] * 3 * count


def _check_range(numbers: list[float]) -> None:
    if min(numbers) < _LOWEST or max(numbers) > _HIGHEST:
        raise ValueError(
            f"{max(numbers, key=lambda n: abs(n - 0.5)):g} is not a fraction of the image's side, from 0 to 1. If "
            "the numbers are pixels, divide them by the image's width and height"
        )


def _lines(data: bytes) -> Iterator[tuple[int, list[float]]]:
    try:
        text = data.decode().replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise BadLine(f"line {line_number}: it is not UTF-8. Save the file as that") from None
    for number, line in enumerate(text.splitlines(), 1):
        line = line.partition("#")[0]
        if "," in line or ";" in line:
            if "." not in line and len(line.replace(", ", ",").replace(";", " ").split()) >= 5:
                line = _DECIMAL_COMMA.sub(".", line)
            line = line.translate(_SEPARATORS)
        if words := line.split():
            try:
                numbers = list(map(float, words))
            except ValueError:
                numbers = [math.nan]
            if not math.isfinite(sum(numbers)) or "_" in line:
                raise BadLine(
                    f"line {number}: {line.strip()!r:.80} is not just numbers, as in `0 0.5 0.5 0.2 0.1`"
                )
            yield number, numbers


def pose_shape(files: Iterable[bytes]) -> PoseShape | None:
    """The shape of the keypoints, if most long lines have visibilities. Raises `ValueError` if it is unclear."""
    long: list[list[float]] = []
    for data in files:
        try:
            long += (numbers for _, numbers in _lines(data) if len(numbers) > 6)
        except BadLine:  # That is reported with the file's name when it is read.
            continue
    flagged = Counter(len(row) for row in long if len(row) % 3 == 2 and set(row[7::3]) <= {0, 1, 2})
    for length, count in flagged.most_common(1):
        if 2 * count > len(long):
            return (length - 5) // 3, 3
    if len({len(row) for row in long}) == 1 and len(long[0]) % 2:
        # A polygon's corners may lie in the box that its first two would make, but then so does the second.
        boxed = [row for row in long if all(_in_box(row, n) for n in range(5, len(row), 2))]
        if 10 * len(boxed) >= 8 * len(long) and not all(_in_box(row, 3) for row in boxed):
            raise ValueError(
                f"lines of {len(long[0])} numbers may be polygons, or boxes with keypoints. Write `kpt_shape: "
                f"[{(len(long[0]) - 5) // 2}, 2]` for keypoints, or `kpt_shape: false` for polygons"
            )
    return None


def _in_box(row: list[float], start: int) -> bool:
    x, y = row[start : start + 2]
    return max(x, y) <= 0 or (abs(x - row[1]) <= 0.55 * row[3] and abs(y - row[2]) <= 0.55 * row[4])
