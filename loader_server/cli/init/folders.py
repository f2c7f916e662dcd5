"""Gives the remaining images their labels from the folders that they are in, and from the files beside them."""

import functools
import json
import posixpath
import re
from typing import Any

import numpy as np

from loader_server.cli.init.columns import HAS_PLACES, Fields, field_of, marks_places
from loader_server.cli.init.inventory import (
    Dataset,
    Inventory,
    base_name,
    below,
    common_folder,
    extension,
    few,
    grouped,
    nearness,
    ordered,
    parent,
    split_of,
    stem,
)
from loader_server.cli.init.masks import Looks
from loader_server.sources.image_folder import STRAY_SHARE
from loader_server.sources.labels.splits import are_splits, role
from loader_server.sources.storage.listing import is_image

_BESIDE = (".txt", ".caption", ".json", ".cls")


def class_folders(images: list[str]) -> tuple[str, dict[str, list[str]]]:
    """The root, and the images in each folder of it. Those that lie in none go by an empty name."""
    root = common_folder(images)
    return root, _by_class(images, root)


def _by_class(images: list[str], root: str) -> dict[str, list[str]]:
    return grouped(images, lambda image: below(parent(image), root).partition("/")[0])


def find_folders(inventory: Inventory, looks: Looks) -> None:
    _pass_over_unlisted(inventory)
    others = dict(inventory.datasets)
    images = [image for image in inventory.images() if not inventory.unplaced[image]]
    splits = _split_folders(inventory, images)
    if len(splits) > 1 and len(splits.get("", ())) <= max(1, STRAY_SHARE * len(images)):
        inventory.pass_over("images in no split's folder", splits.pop("", ()))
    for name, folders in sorted(grouped(splits, split_of).items(), key=lambda item: item[0] != "train"):
        images = [image for folder in folders for image in splits[folder]]
        is_lone = name == "train" and name not in others and len(class_folders(images)[1]) > 1
        if (not name and len(splits) > 1) or (others and name in ("", "train") and not is_lone):
            inventory.refuse("images without labels, beside others that have them", images)
        elif len(set(map(parent, folders))) > 1:
            _add_splits_in_classes(inventory, name, folders, splits)
        else:
            for folder in sorted(folders, key=len):
                _add(inventory, name or "train", folder, splits[folder], looks)
    if (
        "train" not in others
        and "train" in inventory.datasets
        and "classes" in inventory.datasets["train"].source
    ):
        for other in others.values():
            other.source |= {"classes": "train"} if "label_column" in other.source else {}


def _pass_over_unlisted(inventory: Inventory) -> None:
    """A table or a COCO file may leave out some of a folder's images."""
    placed = grouped((image for each in inventory.datasets.values() for image in each.images), parent)
    for folder, images in grouped(inventory.images(), parent).items():
        if len(images) <= len(placed.get(folder, ())):
            inventory.pass_over("images that have no labels", images)


def _split_folders(inventory: Inventory, images: list[str]) -> dict[str, list[str]]:
    """The images in each split's folder. `train` may also be a class of vehicles."""
    inside: dict[str, set[str]] = {}
    for folder in {parent(file) for file in (*inventory.files, *images) if is_image(file)}:
        while folder:
            inside.setdefault(parent(folder), set()).add(base_name(folder))
            folder = parent(folder)

    @functools.cache
    def split_folder(folder: str) -> str:
        if not folder or (above := split_folder(parent(folder))):
            return folder and above
        if not role(base_name(folder)):
            return ""
        beside = inside[parent(folder)]
        is_split = are_splits(list(beside)) or all(map(role, beside)) or len(inside.get(folder, ())) > 1
        wraps = are_splits(list(inside.get(folder, ())))
        return folder if (is_split or inventory.datasets) and not wraps else ""

    return grouped(images, lambda image: split_folder(parent(image)))


def _add_splits_in_classes(
    inventory: Inventory, name: str, folders: list[str], splits: dict[str, list[str]]
) -> None:
    """As in `cat/train` and `dog/train`."""
    images = [image for folder in folders for image in splits[folder]]
    if len(set(map(parent, map(parent, folders)))) > 1 or set(map(parent, images)) != set(folders):
        inventory.refuse("the splits of several datasets: run init on the folder of each", images)
        return
    labels = [base_name(parent(parent(image))) for image in images]
    classes = "train" if "train" in inventory.datasets else ordered(set(labels))
    rows: list[list[Any]] = [["path", "label"], *map(list, zip(images, labels, strict=True))]
    inventory.add(
        name, Dataset({"type": "manifest", "root": inventory.top, "classes": classes}, images, rows)
    )


def _add(inventory: Inventory, name: str, folder: str, images: list[str], looks: Looks) -> None:
    root, classes = class_folders(images)
    train = inventory.datasets.get("train")
    known = train.source.get("classes", []) if train else []
    if lone := next((part for part in below(root, folder).split("/") if part in known), None):
        root = f"/{root}/".rpartition(f"/{lone}/")[0][1:]  # A split that has only one of the classes.
        classes = {lone: images}
    loose = classes.pop("", [])
    if classes and loose:
        if len(loose) > max(1, STRAY_SHARE * len(images)):
            inventory.refuse("images beside the folders that hold the others", loose)
            return
        inventory.pass_over("images in no class folder", loose)
        _add(inventory, name, folder, [image for each in classes.values() for image in each], looks)
        return
    by_name = list(grouped(images, lambda image: re.sub(r"\d+", "", base_name(image))).values())
    by_folder = list(classes.values())
    is_by_class = all(len(set(map(parent, each))) == 1 for each in by_name) and bool(classes)
    if _are_pairs(by_folder, looks) or (not is_by_class and _are_pairs(by_name, looks)):
        inventory.refuse(
            "they look like pairs of images, not like classes: list the pairs in a CSV file", images
        )
        return
    fields, beside = _fields_beside(inventory, images)
    records = [
        file
        for file in inventory.unplaced
        if parent(file) == root and stem(file).partition("_")[0] in classes
    ]
    if beside and all(each.isdigit() and stem(files[0]).startswith(each) for each, files in classes.items()):
        inventory.pass_over("the download's records", records)
        classes = {}  # They are numbered batches of files.
    source: dict[str, Any] = {"type": "image_folder", "root": inventory.top / root}
    if classes and not known:
        source["classes"] = ordered(classes)
    elif classes and classes.keys() <= set(known):
        source["classes"] = "train"
    if fields:
        label = {"label": {"from": "folder", "as": "class"}} if classes else {}
        source["fields"] = {"image": {"from": "image", "as": "image"}} | label | fields
    elif not classes:
        source["labels"] = False
        if len(by_name) > 1 and min(map(len, by_name)) > 1:
            inventory.remarks.append(
                f"If names such as {by_name[0][0]} and {by_name[1][0]} tell classes, list those in a CSV file."
            )
    inventory.add(name, Dataset(source, images), beside)


def _are_pairs(groups: list[list[str]], looks: Looks) -> bool:
    """Whether the first two folders show the same things, file by file, or one holds the other's masks."""
    if not 1 < len(groups) <= 4 or len(set(map(len, groups))) > 1 or len(groups[0]) < 2:
        return False
    pairs = few(list(zip(*groups[:2], strict=True)), 4)
    if all(looks.is_mask_of(*pair) for pair in pairs) or all(looks.is_mask_of(*pair[::-1]) for pair in pairs):
        return True

    def alike(one: str, other: str) -> bool:
        small = []
        for values in (looks[one].values, looks[other].values):
            rows, columns = (np.linspace(0, side - 1, 24, dtype=int) for side in values.shape)
            picked = values[np.ix_(rows, columns)].ravel()
            small.append(picked >> 8 & 255 if picked[0] >> 24 else picked)
        return all(np.ptp(each) for each in small) and np.corrcoef(small)[0, 1] > 0.7

    return all(alike(*pair) for pair in pairs) and not alike(pairs[0][0], pairs[1][1])


def _fields_beside(inventory: Inventory, images: list[str]) -> tuple[Fields, list[str]]:
    """From files that share the images' names, in the same folder or, for a flat one, in another."""
    fields: Fields = {}
    used: list[str] = []
    starts, root = {image.rpartition(".")[0] for image in images}, common_folder(images)
    stems = set(map(stem, images)) if len(set(map(parent, images))) == 1 else set()

    def pattern(file: str) -> str:
        if file.rpartition(".")[0] in starts:
            return "{}" + extension(file)
        is_ours = stem(file) in stems and nearness(parent(file), root)[0] > 0
        return (
            f"{posixpath.relpath(parent(file) or '.', root or '.')}/{{}}{extension(file)}" if is_ours else ""
        )

    for template, files in grouped(inventory.ending_in(*_BESIDE), pattern).items():
        ending = template.rpartition(".")[2]
        if not template or 2 * len(files) < len(images):
            continue
        field = field_in_files(ending, [inventory.text(file) for file in few(files, 50)])
        if field is None:
            inventory.refuse(HAS_PLACES, files)
            continue
        field |= {"default": ""} if len(files) < len(images) and field["as"] != "class" else {}
        name = "text" if field["as"] == "text" and "text" not in fields else ending
        if name not in fields:
            fields[name] = field | ({} if template.startswith("{}") else {"template": template})
            used += files
    return fields, used


def field_in_files(ending: str, texts: list[str]) -> dict[str, Any] | None:
    """None for files that mark places in the image."""
    texts = [text.strip() for text in texts]
    if ending.lower().endswith("json"):
        try:
            return (
                None
                if any(marks_places("", json.loads(text)) for text in texts)
                else {"from": ending, "as": "json"}
            )
        except (ValueError, RecursionError):
            return None
    lines = [line.replace(",", " ").split() for text in texts for line in text.splitlines()[:1]]
    if lines and all(
        sum(word.replace(".", "").isdigit() for word in line) >= max(4, len(line) - 2) for line in lines
    ):
        return None
    is_short = all(len(text.split()) == 1 for text in texts) and len(set(texts)) < len(texts)
    is_label = ending in ("cls", "class", "label") or is_short
    return {"from": ending} | (
        field_of("label", texts) if is_label else {"as": "text"} | ({} if all(texts) else {"default": ""})
    )
