"""From the labels that a table or archive lists, to numbers."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sources.base import Context
from loader_server.sources.labels.classes import LabelledSpec, numberings
from loader_server.sources.labels.numbering import Numbering
from loader_server.sources.names import Names

MOST_FLOAT = np.finfo(np.float32).max.item()

_WHOLE = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TRUTHS = {"false": "0", "true": "1"}
_MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf"})
_FEWEST_PHRASES, _DISTINCT_SHARE = 8, 0.8
"""From this many samples on, labels are taken for captions if this share of them are different phrases."""
_PHRASE = re.compile(r"\S\s+\S|[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]{6}")
"""Several words, or a long run in a script that has no spaces."""
_MOST_SHARED = 1 << 17
"""So many different labels are kept only once. There may be as many as there are samples."""


class Labels:
    """Kept as compact text, since only the whole column shows whether it holds names or numbers."""

    def __init__(self) -> None:
        self.width = 0
        self.names: list[str] = []
        """What the numbers stand for, where the data says so."""
        self.expected = False
        """Whether the data has a place for labels, even if that is empty."""
        self._texts = Names()
        """In the order in which they first came."""
        self._codes = array("I")
        """Each label's place in `_texts`."""
        self._code_of: dict[str, int] = {}

    def add(self, value: Any) -> None:
        """One sample's label, or its list of numbers. Raises `ValueError` for anything else."""
        row = value if isinstance(value, list) else [value]
        if len(row) != (self.width or len(row)) or not row:
            raise ValueError(f"has {len(row)} labels, but every sample needs {self.width or 'at least 1'}")
        self.width, self.expected = len(row), self.expected or value is not None
        for item in row:
            if not isinstance(item, str | int | float | None):
                raise ValueError(f"has the label {item!r:.60}, which is neither a name nor a number")
            text = "" if item is None else str(item)
            if (code := self._code_of.get(text)) is None:
                code = len(self._texts)
                self._texts.append(unicodedata.normalize("NFC", text.strip()))
                if code < _MOST_SHARED:
                    self._code_of[text] = code
            self._codes.append(code)

    def class_names(self) -> list[str]:
        """The sorted names, or nothing if the labels are numbers."""
        if self.width != 1 or all(_NUMBER.fullmatch(_digits(text)) for text in self._texts if text):
            return []
        return sorted(set(self._texts))

    def place_of(self, text: str) -> int:
        code = next(code for code, other in enumerate(self._texts) if other == text)
        return self._codes.index(code) // self.width

    def settle(
        self, spec: LabelledSpec, context: Context, where: Callable[[int], str]
    ) -> tuple[NDArray[Any] | None, list[str]]:
        """The labels and the classes. `where` names a sample in an error."""
        if not any(self._texts):
            if self.expected:
                raise ServerError(
                    f"{where(0)}: the label is missing, and so are all the others. Fill them in, or write "
                    "`labels: false` to use none."
                )
            if spec.labels and spec.classes is not None:
                raise ServerError(f"{spec.place} has no labels, so `classes:` cannot apply.")
            return None, []

        def refuse(text: str, problem: str) -> ServerError:
            return ServerError(f"{where(self.place_of(text))}: {problem}".rstrip())

        if not all(self._texts):
            raise refuse("", "the label is missing. Fill it in, or write `labels: false` to use none.")
        stated = spec.stated(context)
        if found := self.class_names():
            if spec.classes is None and self._are_captions(found, spec, context):
                raise refuse(
                    phrase := next(filter(_PHRASE.search, self._texts)),
                    f"nearly every label is a different phrase, such as {phrase!r:.80}. To serve them as text, "
                    "write `fields:` with `as: text` for them. If they are classes, write `classes: own`.",
                )
            if spec.classes is None and (typo := _likely_typo(found)):
                name, why = typo
                raise refuse(name, f"{why} Correct it, or write `classes: own` if these are classes.")
            return self._by_name(found, spec.numbering(Numbering(found), context), refuse)
        if stated and stated.by_value and not self.names:  # Numbers stand for themselves in both sets.
            stated = None
        if stated and self.width == 1 and not self.names:
            found = sorted(set(self._texts))
            if None not in stated.numbers(found):  # The classes have numbers for names.
                return self._by_name(found, spec.numbering(Numbering(found), context), refuse)
        numbers = self._numbers(refuse)
        if self.width > 1:
            return numbers.reshape(-1, self.width), stated.classes if stated else self.names
        if self.names:
            return self._renumbered(numbers, spec.numbering(Numbering(self.names), context), where)
        if (stated or numbers.dtype.kind == "i") and (matched := _matched(numbers, spec, context)):
            return matched
        if stated and (wrong := (numbers % 1 != 0) | (numbers >= len(stated.classes))).any():
            row = int(wrong.argmax())
            raise ServerError(
                f"{where(row)}: the label {self._texts[self._codes[row]]} is neither the name nor the number of "
                f"one of the {len(stated.classes):,} classes of {stated.origin}."
            )
        return (numbers.astype(np.int64), stated.classes) if stated else (numbers, [])

    def _are_captions(self, found: list[str], spec: LabelledSpec, context: Context) -> bool:
        if not are_captions(found, len(self._codes)):
            return False
        # A small validation set may have one image of each of the training set's classes.
        training = numberings(spec.training_sets(context)[1], context)
        return all(None in numbering.numbers(found) for numbering in training)

    def _by_name(
        self, found: list[str], numbering: Numbering, refuse: Callable[[str, str], ServerError]
    ) -> tuple[NDArray[Any], list[str]]:
        numbers = dict(zip(found, numbering.numbers(found), strict=True))
        for name in found:
            if numbers[name] is None:  # By itself, it may match a class that another spelling has taken.
                [numbers[name]] = numbering.numbers([name])
            if numbers[name] is None:
                raise refuse(name, numbering.unknown(name))
        return self._mapped(numbers.get, np.int64), numbering.by_label()

    def _mapped(self, value_of: Callable[[str], Any], dtype: type) -> NDArray[Any]:
        return np.fromiter(map(value_of, self._texts), dtype, len(self._texts)).take(np.asarray(self._codes))

    def _numbers(self, refuse: Callable[[str, str], ServerError]) -> NDArray[Any]:
        def as_float(text: str) -> float:
            if not _NUMBER.fullmatch(digits := _digits(text)):
                raise refuse(text, f"{text!r:.60} is not a number, as each of several labels must be.")
            if abs(number := float(digits)) > MOST_FLOAT:
                raise refuse(text, f"{text:.60} is too large for a float32 label.")
            return number

        if all(_WHOLE.fullmatch(_digits(text)) for text in self._texts):
            return self._mapped(as_number, np.int64)
        return self._mapped(as_float, np.float32)

    def _renumbered(
        self, numbers: NDArray[Any], numbering: Numbering, where: Callable[[int], str]
    ) -> tuple[NDArray[Any], list[str]]:
        """A negative number stands for no label, and stays."""
        if numbering.by_label() == self.names:  # Even if two classes have one name, as ImageNet's cranes do.
            return numbers, self.names
        table = numbering.numbers(self.names)
        rows, renumbered = numbers >= 0, numbers.copy()
        values, places = np.unique(numbers[rows], return_inverse=True)
        for number in values.tolist():
            if number % 1 or number >= len(table) or table[int(number)] is None:
                name = str(number) if number % 1 or number >= len(table) else self.names[int(number)]
                raise ServerError(
                    f"{where(int((numbers == number).argmax()))}: {numbering.unknown(name)}".rstrip()
                )
        renumbered[rows] = np.array([table[int(number)] for number in values.tolist()])[places]
        return renumbered, numbering.by_label()


def _matched(
    numbers: NDArray[Any], spec: LabelledSpec, context: Context
) -> tuple[NDArray[Any], list[str]] | None:
    """The labels and classes, if the numbers name classes that have other labels, as folders `0` to `11` do."""
    rows = numbers >= 0
    values, places = np.unique(numbers[rows], return_inverse=True)
    if not len(values) or (values % 1).any():
        return None
    own = Numbering([str(int(value)) for value in values], by_value=True)
    numbering = spec.numbering(own, context)
    if numbering.by_value or None in (table := numbering.numbers(own.classes)) or table == values.tolist():
        return None
    labels = numbers.astype(np.int64)
    labels[rows] = np.array(table)[places]
    return labels, numbering.classes


def are_captions(distinct: Collection[str], count: int) -> bool:
    """Whether nearly all of so many values are different phrases."""
    if count < _FEWEST_PHRASES or len(distinct) < _DISTINCT_SHARE * count:
        return False
    return 2 * sum(bool(_PHRASE.search(text)) for text in distinct) > len(distinct)


def as_number(text: str) -> int | float | None:
    text = _digits(text)
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _NUMBER.fullmatch(text) else None


def _digits(text: str) -> str:
    return _TRUTHS.get(text.lower(), text)


def _likely_typo(names: Sequence[str]) -> tuple[str, str] | None:
    """A name that suggests a mistake in the file, and why."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    wordless = all(word.lower() in _MISSING or not any(map(str.isalpha, word)) for word in words)
    numeric = bool(numbers) or any(re.fullmatch(r"\W*\d[\d\W]*", word) for word in words)
    lone = len(words) == 1 and len(numbers) > 1
    if (numeric and wordless) or lone or not all(map(_WHOLE.fullmatch, numbers)):
        odd = words[0]
        return odd, f"the labels look like numbers, but {odd!r:.60} is not a plain one such as 1234.5."
    seen: dict[str, str] = {}
    for name in words:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if len(name) > 1 and seen.setdefault(plain, name) != name:
            return (
                name,
                f"the labels {name!r} and {seen[plain]!r} differ only in letter case, spaces or a dot.",
            )
    return None
