"""Pairs images with their label files, and reads them all once to check, count and fingerprint them."""

import itertools
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from loader_protocol.hashing import digest
from loader_server.errors import ServerError
from loader_server.runtime.logs import Progress
from loader_server.sources.detection.categories import Categories
from loader_server.sources.detection.source import OUTSIDE_KEYPOINTS, UNSERVED_KEYPOINTS, ObjectIndex
from loader_server.sources.names import Names
from loader_server.sources.yolo.lines import BadLine, Layout, Row
from loader_server.sources.yolo.metadata import is_list_of_classes


class YoloIndex(ObjectIndex):
    layout: Layout

    def __init__(self, images: list[str], files: list[str], images_root: str, labels_root: str) -> None:
        """Both lists hold paths below their root."""
        super().__init__()
        self._root, self._hash = labels_root, ""
        self._in_use: set[int] = set()
        by_stem = {_composed(name[:-4]): name for name in files}
        stems = [os.path.splitext(name)[0] for name in images]
        found = [
            by_stem.get(_composed(s)) or by_stem.get(_composed(n)) for s, n in zip(stems, images, strict=True)
        ]
        self.names, self.ids = Names(images), np.arange(len(images))
        self.files = Names(name or f"{stem}.txt" for name, stem in zip(found, stems, strict=True))
        """For an image that has none, the name that one would have."""
        self.has_file = np.array([name is not None for name in found])
        strays = sorted(
            n for n in set(files).difference(found) if not is_list_of_classes(os.path.basename(n))
        )
        self.left_out["label files that have no image"] = len(strays)
        paired = int(self.has_file.sum())
        if not paired or min(len(strays), len(images) - paired) > paired:
            others = f"Its files have names like {strays[0]}" if strays else "It has no label files"
            raise ServerError(
                f"{len(images) - paired:,} of the {len(images):,} images in {images_root} have no label file in "
                f"{labels_root}, such as {self.files[found.index(None)]}. {others}. Set `images` and `labels` to "
                "folders whose files have the same names and subfolders."
            )

    def take(self, contents: Iterable[bytes], layout: Layout, with_keypoints: bool) -> None:
        """`contents` has an item for each image."""
        self.layout, hasher, fault, faults = layout, xxhash.xxh3_64(), "", 0
        progress, total = Progress(self._root, "label files", len(self.names)), Counter[str]()
        for index, data in enumerate(contents):
            progress.add()
            try:
                rows = layout.rows(data)
            except BadLine as error:
                fault, faults = fault or f"{self._root}/{self.files[index]}, {error}.", faults + 1
                continue
            numbers = array("d", [len(rows)])
            for row in rows:
                numbers.extend(itertools.chain((row.category,), row.corners, row.polygon, row.points))
                total[self._count(row, with_keypoints)] += 1
            hasher.update(numbers)
        if fault:
            raise ServerError(fault + f" Label files with a fault: {faults:,}." * (faults > 1))
        self._hash = hasher.hexdigest()
        self.count_lost(total["flat"], total["flat"] + total["outside"], total.total(), self._root)

    def _count(self, row: Row, with_keypoints: bool) -> str:
        label, (left, top, right, bottom) = row.category + 1, row.corners
        self._in_use.add(label)
        if left >= right or top >= bottom:
            return "flat"
        if left >= 1 or top >= 1 or right <= 0 or bottom <= 0:
            return "outside"
        if row.has_confidence:
            self.left_out["confidences after a box (the boxes are served)"] += 1
        if points := row.points:
            inside = [
                0 <= points[n] <= 1 and 0 <= points[n + 1] <= 1
                for n in range(0, len(points), 3)
                if points[n + 2]
            ]
            if with_keypoints:
                self.left_out[OUTSIDE_KEYPOINTS] += inside.count(False)
            else:
                self.left_out[UNSERVED_KEYPOINTS] += bool(inside)
        return "served"

    def name_classes(self, names: Mapping[int, str]) -> None:
        """A class without a name goes by its number. Each one's own label is its number plus one."""
        count = max(max(self._in_use, default=0), max(names, default=-1) + 1)
        self.categories = Categories.of_file(
            self._root, {n: names.get(n, str(n)) for n in range(count)}, False
        )

    def labels_in_use(self) -> list[int]:
        return sorted(self._in_use)

    def fingerprint(self) -> str:
        return digest(self.names.digest(), self._hash, self.categories.names, self.served_labels.tolist())


def _composed(name: str) -> str:
    """macOS spells accents in two code points."""
    return unicodedata.normalize("NFC", name)
