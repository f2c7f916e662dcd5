"""One field's values for all samples, in a few buffers that the workers share."""

import bisect
import json
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.sources.base import Context
from loader_server.sources.fields.spec import FieldSpec
from loader_server.sources.fields.values import SEPARATORS, is_blank, value_of
from loader_server.sources.labels.classes import OWN, LabelledSpec
from loader_server.sources.labels.column import Labels
from loader_server.sources.labels.numbering import Numbering

_MOST_NUMBERED = 1_000_000


class Texts:
    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def add(self, value: Any) -> None:
        self._text += value.encode(errors="surrogatepass")
        self._ends.append(len(self._text))

    def __getitem__(self, index: int) -> Any:
        return self._text[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._text) + xxhash.xxh3_64_hexdigest(self._ends)


class Documents(Texts):
    def add(self, value: Any) -> None:
        super().add(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def __getitem__(self, index: int) -> Any:
        return json.loads(super().__getitem__(index))


class Numbers:
    """A number, or a row of them, for each sample."""

    def __init__(self, kind: str) -> None:
        self._numbers: array[Any] = array("q" if kind == "int" else "f")
        self._dtype = np.int64 if kind == "int" else np.float32
        self._shape: tuple[int, ...] | None = None

    def add(self, value: Any) -> None:
        shape = (len(value),) if isinstance(value, list) else ()
        if self._shape not in (None, shape):
            raise ValueError(f"is {value!r:.60}, of another length than those before it. Write `as: json`")
        self._shape = shape
        self._numbers.extend(value if shape else [value])

    def __getitem__(self, index: int) -> Any:
        if not self._shape:
            return self._dtype(self._numbers[index])
        return np.array(self._numbers[index * self._shape[0] : (index + 1) * self._shape[0]], self._dtype)

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._numbers)


class Classes:
    """One class for each sample. They have numbers once `settle` has seen the other splits."""

    def __init__(self) -> None:
        self.found = Labels()
        self.labels: NDArray[Any] = np.zeros(0, np.int64)
        self.classes: list[str] = []

    def add(self, value: Any) -> None:
        self.found.add(value)

    def settle(self, spec: LabelledSpec, context: Context, where: Callable[[int], str]) -> None:
        labels, self.classes = self.found.settle(spec, context, where)
        if labels is not None and (fractions := labels % 1 != 0).any():
            row = int(fractions.argmax())
            raise ServerError(f"{where(row)}: {labels[row]:g} is not a class. Write `as: float`.")
        self.labels = self.labels if labels is None else labels.astype(np.int64)
        self.found = Labels()

    def __getitem__(self, index: int) -> Any:
        return self.labels[index]

    def digest(self) -> str:
        return digest(xxhash.xxh3_64_hexdigest(self.labels.data), self.classes)


class MultiHot(Classes):
    """Any number of classes for each sample. Only those that it has are kept."""

    def __init__(self) -> None:
        super().__init__()
        self._ends = array("q", [0])

    def add(self, value: Any) -> None:
        for label in value:
            self.found.add(label)
        self._ends.append(self._ends[-1] + len(value))

    def settle(self, spec: LabelledSpec, context: Context, where: Callable[[int], str]) -> None:
        def where_label(place: int) -> str:
            return where(bisect.bisect_right(self._ends, place) - 1)

        if not self._ends[-1]:
            raise ServerError(f"{where(0)}: no sample has a label there. Fill them in, or remove the field.")
        if spec.classes is None and (
            joined := _joined(self.found.class_names(), np.diff(self._ends).max() > 1)
        ):
            raise ServerError(
                f"{where_label(self.found.place_of(joined))}: {joined!r:.60} looks like several labels with "
                f"another separator. Correct it or `separator`, or write `classes: {OWN}` if it is one class."
            )
        super().settle(spec, context, where_label)
        if (wrong := (self.labels < 0) | (self.labels >= (len(self.classes) or _MOST_NUMBERED))).any():
            place = int(wrong.argmax())
            raise ServerError(f"{where_label(place)}: {self.labels[place]} is not a class. List `classes:`.")
        if not self.classes:  # A row is as long in a split that lacks the highest numbers.
            own = list(map(str, range(self.labels.max() + 1)))
            numbering = spec.numbering(Numbering(own), context)
            listed = numbering.by_label()
            self.classes = listed if listed[: len(own)] == own else own

    def __getitem__(self, index: int) -> Any:
        row = np.zeros(len(self.classes), np.float32)
        row[self.labels[self._ends[index] : self._ends[index + 1]]] = 1
        return row

    def digest(self) -> str:
        return super().digest() + xxhash.xxh3_64_hexdigest(self._ends)


def _joined(names: list[str], is_split: bool) -> str | None:
    """A name with a part that others have too. Spaces count only if the separator has split no cell."""
    parts = {
        name: {part.strip() for part in SEPARATORS.split(name if is_split else name.replace(" ", ","))}
        for name in names
    }
    counts = Counter(part for each in parts.values() for part in each)
    shared = (
        name for name, each in parts.items() if len(each) > 1 and any(counts[part] > 1 for part in each)
    )
    return next(shared, None)


Column = Texts | Numbers | Classes


class Columns:
    """The fields that an index holds. It goes from the process that builds the index to the fork server."""

    def __init__(self) -> None:
        self.by_name: dict[str, Column] = {}
        self.given: set[str] = set()
        """The fields for which any sample has a value."""

    def add(self, name: str, field: FieldSpec, cell: Any, classes: list[str] | None = None) -> None:
        """Raises `ValueError` with a sentence about the cell. `classes` are the data's own names for numbers."""
        if name not in self.by_name:
            self.by_name[name] = _empty(field, classes or [])
        if name not in self.given and not is_blank(cell):
            self.given.add(name)
        try:
            self.by_name[name].add(value_of(field, cell))
        except ValueError as error:
            raise ValueError(f"the field {name!r} {error}.") from None

    def class_names(self) -> list[str]:
        """Those of the first field that has classes."""
        first = next((column for column in self.by_name.values() if isinstance(column, Classes)), None)
        return first.found.names or first.found.class_names() if first else []


def _empty(field: FieldSpec, classes: list[str]) -> Column:
    if field.is_label:
        column = Classes() if field.kind == "class" else MultiHot()
        column.found.names = field.origin if len(field.origin) > 1 else classes
        return column
    return Texts() if field.kind == "text" else Documents() if field.kind == "json" else Numbers(field.kind)
