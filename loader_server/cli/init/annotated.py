"""Recognises data with masks or boxes."""

import contextlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

from PIL import Image

from loader_server.cli.init.tree import (
    Sources,
    by_split,
    files,
    images,
    split_folders,
    split_name,
    subfolders,
)
from loader_server.decode.whole import decoding
from loader_server.errors import BadSample
from loader_server.sources.labels.splits import role

_IMAGES = re.compile(r"(?<![a-z])(jpeg)?(images?|imgs?|photos?|rgb)(?![a-z])", re.IGNORECASE)
_MASKS = re.compile(
    r"(?<![a-z])(masks?|labels?|ann|annotations?|seg|segmentations?|segmentationclass|gt|trimaps?)(?![a-z])",
    re.IGNORECASE,
)
_FILE_NAME = re.compile(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")')
_PEEK_BYTES = 1 << 20
_MASKS_SEEN = 50


def find_coco(folder: Path) -> Sources:
    near = [folder, *(each for each in subfolders(folder) if role(each.name) or _MASKS.search(each.name))]
    first_images = {path: _first_image(path) for place in near for path in files(place, (".json",))}
    sources: Sources = {}
    for name, group in by_split((path for path, first in first_images.items() if first), folder).items():
        path = min(group, key=lambda path: "instances" not in path.name)
        places = [folder, *subfolders(folder)]
        places += [inner for each in places if _IMAGES.search(each.name) for inner in subfolders(each)]
        places.sort(key=lambda place: split_name(str(place.relative_to(folder))) != name)
        for root in (path.parent, *places):
            with contextlib.suppress(OSError, ValueError):  # The name is one that no file can have.
                if (root / first_images[path]).is_file():
                    sources[name] = {"type": "coco", "images": root, "annotations": path}
                    break
    return sources


def _first_image(path: Path) -> str:
    """The first image that a COCO file with boxes names, or nothing. Such a file may be too large to parse."""
    first, boxes, text = None, False, b""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        while block := file.read(_PEEK_BYTES):
            text = text[-4096:] + block
            first, boxes = first or _FILE_NAME.search(text), boxes or b'"bbox"' in text
            if first and boxes:
                return str(json.loads(first[1])).replace("\\", "/")
    return ""


def find_segmentation(folder: Path) -> Sources:
    splits = {name: place for name, place in split_folders(folder).items() if place != folder}  # train/images
    sources = {name: each for name, place in splits.items() for each in _pairs(place).values()}
    sources = sources or _pairs(folder)
    if list(sources) != ["train"]:
        return sources
    [whole] = sources.values()
    photos, masks = split_folders(whole["images"]), split_folders(whole["masks"])
    if len(photos) > 1:  # images/train
        return {name: _source(photos[name], masks[name]) for name in photos if name in masks}
    lists = {name: folder / "ImageSets" / "Segmentation" / f"{name}.txt" for name in ("train", "val")}  # VOC
    return {name: {**whole, "split": path} for name, path in lists.items() if path.is_file()} or sources


def _pairs(folder: Path) -> Sources:
    """Such as `images` and `masks`, or `train_images` and `train_masks`."""
    inside = [each for each in subfolders(folder) if _IMAGES.search(each.name) or _MASKS.search(each.name)]
    inside = [each for each in inside if any(images(each))]
    masks = by_split((each for each in inside if _MASKS.search(each.name)), folder)
    photos = by_split((each for each in inside if not _MASKS.search(each.name)), folder)
    return {name: _source(photos[name][0], masks[name][0]) for name in photos if name in masks}


def _source(photos: Path, masks: Path) -> dict[str, Any]:
    source: dict[str, Any] = {"type": "segmentation", "images": photos, "masks": masks}
    stem = next((path.stem for path in images(photos)), "")
    endings = [path.stem.removeprefix(stem) for path in images(masks) if path.stem.startswith(stem)]
    if ending := min((each for each in endings if not each[:1].isdigit()), key=len, default=""):
        source["mask_suffix"] = ending
    values: set[int] = set()
    for path in itertools.islice(images(masks), _MASKS_SEEN):
        with contextlib.suppress(BadSample), decoding(), Image.open(path) as mask:
            counts = (mask if mask.mode == "P" else mask.convert("L")).histogram()
            values |= {value for value, count in enumerate(counts) if count}
    if values == {0, 255}:
        source["label_map"] = {0: 0, 255: 1}
    return source
