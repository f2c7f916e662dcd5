"""A COCO file's objects in a few arrays, grouped by image."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes, has_area
from loader_server.sample.field import check_same_size
from loader_server.sample.keypoints import Keypoints
from loader_server.sources.coco.file import CocoFile, Id
from loader_server.sources.detection.categories import Categories
from loader_server.sources.detection.flips import Pairs, partner_table
from loader_server.sources.detection.outlines import draw_outlines
from loader_server.sources.detection.source import OUTSIDE_KEYPOINTS, UNSERVED_KEYPOINTS, ObjectIndex
from loader_server.sources.names import Names


class CocoIndex(ObjectIndex):
    """Images come in the order of their ids, as in torchvision's CocoDetection. Label 0 is the background."""

    def __init__(self, file: CocoFile, crowds: str | None, ids_as_labels: bool, pairs: Pairs | None) -> None:
        super().__init__()
        images = sorted(file.images, key=lambda image: (isinstance(image[0], str), image[0]))
        if not images:
            raise ServerError(f"{file.path} lists no images.")
        self.names = Names(image[1] for image in images)
        self.ids = np.array([image[0] for image in images])
        self.categories = Categories.of_file(file.path, file.categories, ids_as_labels)
        self._path, self._sizes = file.path, np.array([image[2:] for image in images])

        index_of = {image[0]: index for index, image in enumerate(images)}
        label_of = {category: label for label, category in enumerate(self.categories.ids) if label}
        indices = self._look_up("image", file.mentioned, index_of)
        labels = self._look_up("category", file.category_ids, label_of)
        owners, is_crowd = indices[np.asarray(file.image_numbers)], np.asarray(file.crowds, bool)
        order = np.argsort(owners, kind="stable")
        if crowds != "keep":
            order = order[~is_crowd[order]]
            if crowds is None and len(order) < is_crowd.sum():
                raise ServerError(
                    f"{file.path} marks {is_crowd.sum():,} of its {len(is_crowd):,} objects as crowds, as some "
                    "labelling tools do with any mask. Write `crowds: keep` to serve them, or `crowds: drop`."
                )
            self.left_out["objects marked as crowds (`crowds: keep` serves them)"] = int(is_crowd.sum())
        self._starts = np.searchsorted(owners[order], np.arange(len(images) + 1))
        self._corners = np.asarray(file.boxes).reshape(-1, 4)[order]
        self._corners[:, 2:] += self._corners[:, :2]
        self._labels, self._crowds = labels[order], is_crowd[order]
        self._outlines, ends = file.outlines, np.asarray(file.outline_ends)
        self._spans = np.stack([ends[order], ends[order + 1]], 1) if file.with_masks else None
        self._points = self._partners = None
        if file.with_keypoints:
            names = [file.keypoint_names.get(category, []) for category in self.categories.ids]
            self._points = file.keypoint_table()[order]
            self._partners = partner_table(names, self._points.shape[1], pairs)
        else:
            self.left_out[UNSERVED_KEYPOINTS] = file.objects_with_keypoints
        self._count(owners[order], file.path)

    def _count(self, owners: NDArray[np.int64], path: str) -> None:
        limits = np.where(self._sizes > 0, self._sizes, np.inf)[owners][:, [1, 0, 1, 0]]
        served = has_area(self._corners.clip(0, limits))
        self.count_lost(int((~has_area(self._corners)).sum()), int((~served).sum()), len(served), path)
        if self._points is not None:
            places, labelled = self._points[..., :2], self._points[..., 2] > 0
            inside = labelled & ((places >= 0) & (places <= limits[:, None, :2])).all(2)
            self.left_out[OUTSIDE_KEYPOINTS] = int((labelled & ~inside).sum())

    def _look_up(self, what: str, ids: Iterable[Id], numbers: Mapping[Any, int]) -> NDArray[np.int64]:
        try:
            return np.fromiter(map(numbers.__getitem__, ids), np.int64)
        except KeyError as error:
            raise ServerError(f"{self._path} annotates the {what} {error}, which it does not list.") from None

    def labels_in_use(self) -> list[int]:
        return [int(label) for label in np.unique(self._labels)]

    def fingerprint(self) -> str:
        parts: list[NDArray[Any]] = [
            self._starts,
            self._corners,
            self.served_labels[self._labels],
            self._crowds,
        ]
        parts += [part for part in (self._points, self._partners) if part is not None]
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
        labels, keypoints = self._labels[own], None
        if self._points is not None and self._partners is not None:
            keypoints = Keypoints(self._points[own].astype(np.float64), self._partners[labels])
        return Boxes(
            self._corners[own],
            self.served_labels[labels],
            self._crowds[own],
            masks,
            height,
            width,
            keypoints=keypoints,
        ).clipped()
