"""Reads a COCO file into arrays. Each annotation is packed as it is parsed, so few are ever Python objects."""

import json
import math
from array import array
from typing import Any

from loader_server.errors import ServerError
from loader_server.sources.coco.outlines import pack_outline

Id = int | str


class CocoFile:
    """The annotations in the file's order. Images and categories are known by the order of first mention."""

    def __init__(self, path: str, data: bytes, with_masks: bool) -> None:
        self.path = path
        self.boxes = array("d")
        """Left, top, width and height."""
        self.image_numbers, self.category_ids, self.crowds = array("q"), array("q"), array("b")
        self.outlines, self.outline_ends = bytearray(), array("q", [0])
        self.mentioned: dict[Id, int] = {}
        """The number of each image id that an annotation names."""
        self.with_masks = with_masks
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
            box = [float(number) for number in entry["bbox"]]
            if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
                raise ValueError(f"its bbox should be [x, y, width, height], not {box!r:.80}")
            self.boxes.extend(box)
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


def _id(value: Any) -> Id:
    return value if isinstance(value, str) else int(value)


def _image(entry: dict[str, Any]) -> tuple[Id, str, int, int]:
    name = str(entry["file_name"]).replace("\\", "/").removeprefix("./")
    return _id(entry["id"]), name, int(entry.get("height") or 0), int(entry.get("width") or 0)


def _category(entry: dict[str, Any]) -> tuple[int, str]:
    return int(entry["id"]), str(entry["name"])
