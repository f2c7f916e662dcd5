"""The labels of a detection dataset's categories."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from loader_server.errors import ServerError
from loader_server.sources.labels.numbering import BACKGROUND, UNUSED, Numbering

_NO_CATEGORY = -1
MAX_LABEL = 100_000


class Categories(NamedTuple):
    """Both lists go by label."""

    names: list[str]
    ids: list[int]
    """The file's own, or -1 for a label that has no category in the file."""

    @classmethod
    def of_file(cls, path: str, names: Mapping[int, str], ids_as_labels: bool) -> "Categories":
        ids = list(names)
        if ids_as_labels:
            if not all(0 < category <= MAX_LABEL for category in ids):
                raise ServerError(
                    f"{path} has category ids outside 1 to {MAX_LABEL:,}, and label 0 is the background. Leave "
                    "out `labels: category_id`."
                )
            ids = [n if n in names else _NO_CATEGORY for n in range(1, max(ids, default=0) + 1)]
        return cls([BACKGROUND, *(names.get(n, UNUSED) for n in ids)], [_NO_CATEGORY, *ids])

    def listed(self) -> dict[int, str]:
        """The file's categories, by label."""
        gap = (UNUSED, _NO_CATEGORY)
        return {n: name for n, name in enumerate(self.names) if n and (name, self.ids[n]) != gap}

    def matches(self, numbering: Numbering) -> dict[int, int]:
        """The numbering's label for each label whose name it has. Raises `ValueError` if that cannot be used."""
        listed, theirs = self.listed(), numbering.by_label()
        counts = Counter(listed.values()), Counter(theirs)
        moves = {}
        for (label, name), new in zip(listed.items(), numbering.numbers(list(listed.values())), strict=True):
            if theirs[label : label + 1] == [name]:
                moves[label] = label
            elif new == 0 and name != BACKGROUND:
                raise ValueError(f"{numbering.origin} gives {name!r} the label 0, which is the background's.")
            elif new is not None and max(count[name] for count in counts) > 1:
                raise ValueError(
                    f"two categories are named {name!r}, and cannot be matched with {numbering.origin}."
                )
            elif new is not None:
                moves[label] = new
        return moves

    def renumbered(self, classes: list[str], moves: Mapping[int, int]) -> "Categories":
        """With these names, and each category at the label that `moves` gives for its present one."""
        size = max(len(classes), max(moves.values(), default=0) + 1)
        names, ids = [*classes, *[UNUSED] * (size - len(classes))], [_NO_CATEGORY] * size
        for old, new in moves.items():
            names[new], ids[new] = self.names[old] if names[new] == UNUSED else names[new], self.ids[old]
        return Categories(names, ids)

    def with_extras(self, classes: list[str], moves: Mapping[int, int]) -> dict[int, int]:
        """Adds the categories that `classes` lacks: where they are if nothing has to move, or else at the end."""
        extras = [label for label in self.listed() if label not in moves]
        free = all(classes[label : label + 1] in ([], [UNUSED]) for label in extras)
        stay = free and all(old == new for old, new in moves.items())
        return {**moves, **{old: old if stay else new for new, old in enumerate(extras, len(classes))}}
