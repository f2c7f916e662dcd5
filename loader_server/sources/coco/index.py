"""A COCO file's objects in a few arrays, grouped by image, and the labels of its categories."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes
from loader_server.sample.field import check_same_size
from loader_server.sources.coco.file import CocoFile, Id
from loader_server.sources.coco.outlines import draw_outlines
from loader_server.sources.labels.numbering import BACKGROUND, UNUSED, Numbering
from loader_server.sources.names import Names

_NO_CATEGORY = -1
_MAX_LABEL = 100_000


class Categories(NamedTuple):
    """Both lists go by label."""

    names: list[str]
    ids: list[int]
    """The file's own, or -1 for a label that has no category in the file."""

    @classmethod
    def of_file(cls, path: str, names: Mapping[int, str], ids_as_labels: bool) -> "Categories":
        ids = list(names)
        if ids_as_labels:
            if not all(0 < category <= _MAX_LABEL for category in ids):
                raise ServerError(
                    f"{path} has category ids outside 1 to {_MAX_LABEL:,}, and label 0 is the background. Leave "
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


class CocoIndex:
    """Images come in the order of their ids, as in torchvision's CocoDetection. Label 0 is the background."""

    def __init__(self, file: CocoFile, keep_crowds: bool, ids_as_labels: bool) -> None:
        images = sorted(file.images, key=lambda image: (isinstance(image[0], str), image[0]))
        if not images:
            raise ServerError(f"{file.path} lists no images.")
        self.names = Names(image[1] for image in images)
        self.ids = np.array([image[0] for image in images])
        self.categories = Categories.of_file(file.path, file.categories, ids_as_labels)
        """As the file alone numbers them."""
        self._path, self._sizes = file.path, np.array([image[2:] for image in images])

        index_of = {image[0]: index for index, image in enumerate(images)}
        label_of = {category: label for label, category in enumerate(self.categories.ids) if label}
        indices = self._look_up("image", file.mentioned, index_of)
        labels = self._look_up("category", file.category_ids, label_of)
        owners, crowds = indices[np.asarray(file.image_numbers)], np.asarray(file.crowds, bool)
        order = np.argsort(owners, kind="stable")
        order = order if keep_crowds else order[~crowds[order]]
        self._starts = np.searchsorted(owners[order], np.arange(len(images) + 1))
        self._corners = np.asarray(file.boxes).reshape(-1, 4)[order]
        self._corners[:, 2:] += self._corners[:, :2]
        self._labels, self._crowds = labels[order], crowds[order]
        self._outlines, ends = file.outlines, np.asarray(file.outline_ends)
        self._spans = np.stack([ends[order], ends[order + 1]], 1) if file.with_masks else None

    def _look_up(self, what: str, ids: Iterable[Id], numbers: Mapping[Any, int]) -> NDArray[np.int64]:
        try:
            return np.fromiter(map(numbers.__getitem__, ids), np.int64)
        except KeyError as error:
            raise ServerError(f"{self._path} annotates the {what} {error}, which it does not list.") from None

    def labels_in_use(self) -> list[int]:
        return [int(label) for label in np.unique(self._labels)]

    def relabel(self, moves: Mapping[int, int]) -> None:
        table = np.array([moves.get(label, 0) for label in range(len(self.categories.ids))], np.int64)
        self._labels = table[self._labels]

    def fingerprint(self) -> str:
        parts = (self._starts, self._corners, self._labels, self._crowds)
        hashes = [xxhash.xxh3_64_hexdigest(part.tobytes()) for part in parts]
        return digest(
            self.ids.tolist(), self.categories.names, hashes, xxhash.xxh3_64_hexdigest(self._outlines)
        )

    def boxes(self, index: int, height: int, width: int) -> Boxes:
        rows, columns = self._sizes[index].tolist()
        check_same_size((height, width), (rows or height, columns or width), f"{self._path} says")
        own, masks = slice(*self._starts[index : index + 2]), None
        if self._spans is not None:
            outlines = [bytes(self._outlines[start:end]) for start, end in self._spans[own]]
            masks = draw_outlines(outlines, height, width, self._path)
        boxes = Boxes(self._corners[own], self._labels[own], self._crowds[own], masks, height, width)
        return boxes.placed(boxes.corners, masks, height, width)
