"""A table from class names to labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_protocol.text import suggest
from loader_server.sources.base import Source

BACKGROUND, UNUSED = "__background__", "N/A"
"""What torchvision's detection models call label 0, and a label that has no class."""

_DIGITS = re.compile(r"[0-9]{1,18}")
_MAX_LISTED = 1_000_000


class Numbering(NamedTuple):
    classes: list[str]
    origin: str = ""
    """Whose classes they are. Empty for the set's own."""
    by_value: bool = False
    """Whether each name is a number, and is itself the label."""

    @classmethod
    def of(cls, source: Source, name: str) -> "Numbering":
        labels = source.labels
        if source.classes or labels is None or labels.ndim != 1 or labels.dtype.kind != "i":
            return cls(list(source.classes), f"the dataset {name!r}")
        return cls(list(map(str, np.unique(labels[labels >= 0]).tolist())), f"the dataset {name!r}", True)

    def numbers(self, names: Sequence[str]) -> list[int | None]:
        """Other letter case, leading zeros, or accents as macOS spells them match where that is unambiguous."""
        exact = {name: int(name) if self.by_value else number for number, name in enumerate(self.classes)}
        counts = Counter(map(_folded, self.classes))
        loose = {_folded(name): number for name, number in exact.items() if counts[_folded(name)] == 1}
        taken = {exact[name] for name in names if name in exact}
        near = {name: number for name in names if (number := loose.get(_folded(name))) not in taken}
        return [exact.get(name, near.get(name)) for name in names]

    def with_numbers(self, names: Sequence[str]) -> "Numbering":
        """The numbering in which each of these names that is a number is its own label."""
        return Numbering([name for name in names if _DIGITS.fullmatch(name)], self.origin, True)

    def by_label(self) -> list[str]:
        """The name of each label from 0 on, or nothing if the labels are too large to list."""
        if not self.by_value:
            return self.classes
        names = {int(name): name for name in self.classes}
        count = max(names, default=-1) + 1
        return [names.get(label, str(label)) for label in range(count)] if count <= _MAX_LISTED else []

    def clash(self, other: "Numbering") -> str | None:
        """A sentence about a class to which the two give different labels, if there is one."""
        listed = {(name, label) for label, name in enumerate(other.classes) if not other.by_value}
        for place, (name, theirs) in enumerate(zip(self.classes, other.numbers(self.classes), strict=True)):
            ours = int(name) if self.by_value else place
            if theirs not in (None, ours) and name != UNUSED and (name, ours) not in listed:
                return f"{name!r} has the label {ours} in {self.origin}, but {theirs} in {other.origin}."
        return None

    def unknown(self, name: str) -> str:
        hint = suggest(name, self.classes)
        return f"the class {name!r} is not among those of {self.origin}. {hint if len(hint) < 300 else ''}"


def _folded(name: str) -> str:
    return str(int(name)) if _DIGITS.fullmatch(name) else unicodedata.normalize("NFC", name).casefold()
