"""Reads a COCO file into arrays. Each annotation is packed as it is parsed, so few are ever Python objects."""

import json
import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sources.detection.outlines import box_around, pack_outline

Id = int | str


class CocoFile:
    """The annotations in the file's order. Images and categories are known by the order of first mention."""

    def __init__(
        self, path: str, data: bytes, with_masks: bool = False, with_keypoints: bool = False
    ) -> None:
        self.path = path
        self.boxes = array("d")
        """Left, top, width and height."""
        self.image_numbers, self.category_ids, self.crowds = array("q"), array("q"), array("b")
        self.outlines, self.outline_ends = bytearray(), array("q", [0])
        self.mentioned: dict[Id, int] = {}
        """The number of each image id that an annotation names."""
        self.with_masks, self.with_keypoints = with_masks, with_keypoints
        self._points, self._point_counts = array("f"), array("q")
        self.objects_with_keypoints = 0
        try:
            top = json.loads(data, object_hook=self._pack_annotation)
        except (ValueError, RecursionError) as error:
            raise ServerError(f"{path} is not JSON: {error}.") from None
        lists = [top.get("images"), top.get("categories")] if isinstance(top, dict) else [None]
        if not all(isinstance(each, list) for each in lists):
            raise ServerError(f"{path} is not a COCO detection file, which lists `images` and `categories`.")
        if odd := next((entry for entry in top.get("annotations") or () if entry is not None), None):
            raise ServerError(f"{path} holds an annotation without image_id and category_id: {odd!r:.120}.")
        self.images: list[tuple[Id, str, int, int]] = self._rows(top["images"], "image", _image)
        """The id, file name, height and width. A side that is not stated is 0."""
        self.categories: dict[int, str] = dict(sorted(self._rows(top["categories"], "category", _category)))
        named = self._rows(top["categories"], "category", _keypoint_names) if with_keypoints else []
        self.keypoint_names: dict[int, list[str]] = dict(named)

    def keypoint_table(self) -> NDArray[np.float32]:
        """Annotations x keypoints x 3. Those with fewer than the most are filled up with unlabelled ones."""
        counts = np.asarray(self._point_counts)
        for category, count in sorted(set(zip(self.category_ids, self._point_counts, strict=True))):
            if count and (names := self.keypoint_names.get(category)) and count != len(names):
                raise ServerError(
                    f"{self.path} names {len(names)} keypoints for {self.categories[category]!r}, but gives one "
                    f"such object {count}. Give each x, y and visibility for every name."
                )
        if not (most := max([counts.max(initial=0), *map(len, self.keypoint_names.values())])):
            raise ServerError(
                f"{self.path} has no keypoints. Leave out `keypoints: true`, or name another file."
            )
        table = np.zeros((len(counts), most, 3), np.float32)
        table[np.arange(most) < counts[:, None]] = np.asarray(self._points).reshape(-1, 3)
        return table

    def _rows(self, entries: list[Any], what: str, read: Any) -> list[Any]:
        rows: dict[Id, Any] = {}
        for entry in entries:
            try:
                row = read(entry)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise self._refusal(f"{what} {entry!r:.120}", error) from None
            if rows.setdefault(row[0], row) is not row:
                raise ServerError(f"{self.path} gives the id {row[0]!r} to more than one {what}.")
        return list(rows.values())

    def _pack_annotation(self, entry: dict[str, Any]) -> dict[str, Any] | None:
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        try:
            points: Any = entry.get("keypoints") or ()
            self.objects_with_keypoints += isinstance(points, list) and any(points)
            if self.with_keypoints:
                points = _keypoints(points)
                self._points.extend(points.ravel().tolist())
                self._point_counts.append(len(points))
            self.boxes.extend(_box(entry, points[points[:, 2] > 0, :2] if self.with_keypoints else ()))
            self.image_numbers.append(self.mentioned.setdefault(_id(entry["image_id"]), len(self.mentioned)))
            self.category_ids.append(int(entry["category_id"]))
            self.crowds.append(bool(int(entry.get("iscrowd") or 0)))
            if self.with_masks:
                self.outlines += pack_outline(entry.get("segmentation"))
                self.outline_ends.append(len(self.outlines))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            what = f"annotation {entry.get('id')!r} of image {entry['image_id']!r}"
            raise self._refusal(what, error) from None
        return None

    def _refusal(self, what: str, error: Exception) -> ServerError:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        return ServerError(f"{self.path}: the {what} cannot be used: {problem}.")


def _box(entry: dict[str, Any], labelled_points: Any) -> list[float]:
    """Where the bbox is absent or has no area, the box around the outline, or else around the keypoints."""
    box = [float(number) for number in entry.get("bbox") or ()]
    is_sound = len(box) == 4 and all(map(math.isfinite, box)) and min(box[2:]) >= 0
    is_empty = not box or (is_sound and min(box[2:]) == 0)
    if is_empty and (around := box_around(entry.get("segmentation")) or box_around([labelled_points], 2)):
        return around
    if not is_sound:
        raise ValueError(f"its bbox should be [x, y, width, height], not {entry['bbox']!r:.80}")
    return box


def _keypoints(numbers: Any) -> NDArray[np.float32]:
    points = np.array(numbers, np.float32)
    if (
        points.size % 3
        or not np.isfinite(points).all()
        or not set(points.ravel()[2::3].tolist()) <= {0, 1, 2}
    ):
        raise ValueError(f"its keypoints should be x, y and a visibility of 0, 1 or 2, not {numbers!r:.80}")
    return points.reshape(-1, 3)


def _keypoint_names(entry: dict[str, Any]) -> tuple[int, list[str]]:
    return int(entry["id"]), list(map(str, entry.get("keypoints") or ()))


def _id(value: Any) -> Id:
    return value if isinstance(value, str) else int(value)


def _image(entry: dict[str, Any]) -> tuple[Id, str, int, int]:
    name = str(entry["file_name"]).replace("\\", "/").removeprefix("./")
    return _id(entry["id"]), name, int(entry.get("height") or 0), int(entry.get("width") or 0)


def _category(entry: dict[str, Any]) -> tuple[int, str]:
    return int(entry["id"]), str(entry["name"])
