"""A COCO file's objects in a few arrays, grouped by image."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes
from loader_server.sources.coco.categories import Categories
from loader_server.sources.coco.file import CocoFile, Id
from loader_server.sources.coco.outlines import draw_outlines
from loader_server.sources.names import Names
from loader_server.sources.sizes import check_same_size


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
