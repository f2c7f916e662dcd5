"""Finds boxes: COCO files, and YOLO's label files."""

import contextlib
import importlib.util
import json
import mmap
import re
from collections import Counter
from typing import Any, NamedTuple

from loader_server.cli.init.inventory import (
    Dataset,
    Inventory,
    base_name,
    common_folder,
    few,
    grouped,
    is_below,
    nearness,
    parent,
    split_of,
    stem,
)
from loader_server.errors import ServerError
from loader_server.sources.storage.storage import Storage
from loader_server.sources.yolo.lines import pose_shape
from loader_server.sources.yolo.metadata import Metadata, is_list_of_classes, read_metadata

_FILE_NAME = re.compile(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")')
_YOLO_LINE = re.compile(r"^\s*\d+(\.0*)?([ \t,;]+[-+.\d][-+.\deE]*){4,}\s*$", re.MULTILINE)


class _Coco(NamedTuple):
    names: list[str]
    boxes: int
    crowds: int
    outlines: int
    keypoints: int


def find_coco(inventory: Inventory) -> None:
    # A JSON file for each image is of another kind, and there may be millions.
    files = [file for file in inventory.ending_in(".json") if stem(file) not in inventory.by_stem]
    found = {file: coco for file in files if (coco := _skim(inventory, file))}
    plain = {split_of(file) for file, coco in found.items() if coco.boxes and not coco.keypoints}
    for file, coco in sorted(found.items(), key=lambda item: (not item[1].boxes, "instances" not in item[0])):
        root, parts, images = _locate(inventory, file, coco.names)
        if not images:
            if inventory.datasets:
                inventory.pass_over("COCO files of images that are not here", [file])
            continue
        if not coco.boxes:
            if not any(image in inventory.unplaced for image in images) or split_of(file) == "test":
                inventory.pass_over("COCO files without boxes, which no source reads", [file])
            continue
        if missing := len(coco.names) - len(images):
            inventory.refuse(
                f"{missing:,} of the images that it names are not in {inventory.top / root}", [file]
            )
            continue
        source: dict[str, Any] = {
            "type": "coco",
            "images": inventory.top / root,
            "annotations": inventory.top / file,
        }
        source |= {"path_parts": parts} if parts else {}
        source |= {"crowds": "keep" if 2 * coco.crowds > coco.boxes else "drop"} if coco.crowds else {}
        source |= {"keypoints": True} if coco.keypoints else {}
        if coco.outlines >= coco.boxes and importlib.util.find_spec("pycocotools"):
            source["masks"] = True
        elif coco.outlines:
            inventory.remarks.append(f"{file} has outlines, which `masks: true` would serve.")
        name = split_of(file) or split_of(root) or "train"
        name += "_keypoints" if coco.keypoints and split_of(file) in plain else ""
        inventory.add(name, Dataset(source, images), [file])


def _skim(inventory: Inventory, file: str) -> _Coco | None:
    """Parsing a large file would take gigabytes."""
    with (
        contextlib.suppress(OSError, ValueError),
        (inventory.top / file).open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        if not re.search(rb'"images"\s*:\s*\[', text) or text.find(b'"segments_info"') >= 0:
            return None
        names = [json.loads(name).replace("\\", "/").removeprefix("./") for name in _FILE_NAME.findall(text)]
        marks = (
            rb'"bbox"\s*:', rb'"iscrowd"\s*:\s*"?[1t]', rb'"segmentation"\s*:\s*(?:\{\s*"|\[\s*\[\s*[-\d])',
            rb'"keypoints"\s*:\s*\[\s*[-\d]',
        )  # fmt: skip
        return _Coco(names, *(len(re.findall(mark, text)) for mark in marks)) if names else None
    return None


def _locate(inventory: Inventory, file: str, names: list[str]) -> tuple[str, int, list[str]]:
    """The images' folder, how many parts of each name lie below it (0 for all), and the images."""
    votes = Counter[tuple[str, int]]()
    for name in few(names, 32):
        parts = name.split("/")
        for image in inventory.by_stem.get(stem(name), ()):
            for count in range(len(parts)):
                if f"/{image}".endswith(tail := "/" + "/".join(parts[-count:])):
                    votes[f"/{image}".removesuffix(tail)[1:], count] += 1
    for root, count in sorted(
        votes, key=lambda way: (votes[way], nearness(file, way[0]), not way[1], way[1])
    )[-1:]:
        paths = [f"{root}/{'/'.join(name.split('/')[-count:])}".removeprefix("/") for name in names]
        if len(set(paths)) == len(set(names)) and nearness(file, root)[0] >= 0:
            return root, count, [path for path in paths if path in inventory.by_stem.get(stem(path), ())]
    return "", 0, []


def find_yolo(inventory: Inventory) -> None:
    texts = [file for file in inventory.ending_in(".txt") if stem(file) in inventory.by_stem]
    texts = [file for file in texts if not is_list_of_classes(base_name(file))]
    pairs: list[tuple[str, list[str]]] = []
    for folder, files in grouped(texts, parent).items():
        written = (text for file in few(files, 50) if (text := inventory.text(file, 1 << 16).strip()))
        if (first := next(written, None)) is None or _YOLO_LINE.search(first):
            votes = Counter(parent(image) for file in files for image in inventory.by_stem[stem(file)])
            most = max(votes.values())
            tied = [each for each, count in votes.items() if count == most]
            pairs.append((max(tied, key=lambda each: nearness(folder, each)), files))
    images = inventory.images()
    for name, group in grouped(pairs, lambda pair: split_of(pair[0]) or "train").items():
        root = common_folder(f"{folder}/" for folder, _ in group)
        files = [file for _, each in group for file in each]
        labels, own = common_folder(files), [image for image in images if is_below(image, root)]
        contents = [inventory.text(file).encode() for file in few(files, 50)]
        if not own or not any(map(bytes.strip, contents)):
            continue
        source: dict[str, Any] = {
            "type": "yolo",
            "images": inventory.top / root,
            "labels": inventory.top / labels,
        }
        if metadata := _metadata(inventory, labels):
            source["classes"] = [metadata.names.get(n, str(n)) for n in range(max(metadata.names) + 1)]
        with contextlib.suppress(ValueError):  # The source says what is unclear.
            if shape := (metadata and metadata.kpt_shape) or pose_shape(contents):
                source |= {"kpt_shape": list(shape), "keypoints": True}
        outlined = {len(line.split()) > 6 for each in contents for line in each.splitlines() if line.strip()}
        if "kpt_shape" not in source and True in outlined:
            if all(outlined) and importlib.util.find_spec("pycocotools"):
                source["masks"] = True
            else:
                inventory.remarks.append("The label files hold polygons, which `masks: true` would serve.")
        inventory.add(name, Dataset(source, own), files)
        strays = [
            f for f in inventory.ending_in(".txt") if is_below(f, labels) and stem(f) not in inventory.by_stem
        ]
        if len(strays) < len(files):
            inventory.pass_over(
                "label files that have no image", (f for f in strays if _YOLO_LINE.search(inventory.text(f)))
            )
    if any(each.source["type"] == "yolo" for each in inventory.datasets.values()):
        inventory.pass_over(
            "the labelling tool's settings", inventory.ending_in(".data", ".cfg", "notes.json")
        )


def _metadata(inventory: Inventory, labels: str) -> Metadata | None:
    found = {}
    for file in inventory.files:
        if file.lower().endswith((".yaml", ".yml")) or is_list_of_classes(base_name(file)):
            with contextlib.suppress(ServerError):
                found[file] = read_metadata(str(inventory.top / file), Storage())
    if not found:
        return None
    best = found[max(found, key=lambda file: (file.endswith("ml"), nearness(labels, parent(file))))]
    inventory.use(file for file, each in found.items() if each.names == best.names)
    return best
