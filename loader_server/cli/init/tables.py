"""Finds tables that name images, and the labels in them."""

import csv
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_server.cli.init.columns import HAS_PLACES, fields_of, label_keys, marks_places
from loader_server.cli.init.folders import class_folders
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
from loader_server.sources.labels.splits import role, without_role
from loader_server.sources.rows import LABEL_COLUMNS
from loader_server.sources.storage.listing import is_image

_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".lst")
_ROW_NUMBERS = re.compile(r"|id|index|idx|unnamed: 0", re.IGNORECASE)


@dataclass
class Table:
    file: str
    columns: dict[str, list[Any]]
    """Without the one that names the images."""
    path_column: str
    images: list[str]
    """One for each row, or an empty name where it is missing."""
    root: str
    suffix: str
    is_readable: bool
    """Whether a manifest source finds its columns and images."""


def find_tables(inventory: Inventory, looks: Looks) -> None:
    files = [file for file in inventory.ending_in(*_ENDINGS) if stem(file) not in inventory.by_stem]
    tables = [table for file in files if (table := _read(inventory, file))]
    tables = _flat_validation(inventory, tables, files)
    earlier = set(inventory.images())
    for table in sorted(tables, key=lambda t: (not t.columns, split_of(t.file) != "train", len(t.file))):
        images = list(filter(None, table.images))
        is_new = any(image in inventory.unplaced for image in images)
        has_values = not all(is_image(str(values[0])) for values in table.columns.values())
        if not is_new and (not has_values or (earlier.isdisjoint(images) and not table.is_readable)):
            inventory.pass_over("lists of images", [table.file])
        elif not is_new and not split_of(table.file):
            inventory.refuse("more labels for images that have some", [table.file])
        elif any(marks_places(name, values[0]) for name, values in table.columns.items()):
            inventory.refuse(HAS_PLACES, [table.file])
        elif missing := len(table.images) - len(images):
            inventory.refuse(f"{missing:,} of its rows name no image that is here", [table.file])
        elif table.columns or split_of(base_name(table.file)):
            _add(inventory, table, looks)
        else:
            inventory.pass_over("lists of images", [table.file])


def _cells(text: str) -> tuple[list[str], list[list[Any]], bool]:
    """The first row, all rows, and whether the first is known to be a header."""
    if text.lstrip().startswith("{"):
        objects = [json.loads(line) for line in text.split("\n") if line.strip()]
        keys = list(dict.fromkeys(key for row in objects for key in row))
        return keys, [[row.get(key) for key in keys] for row in objects], True
    lines = [line for line in text[: 1 << 16].split("\n")[:20] if line.strip()]
    delimiter = max("\t;,|", key=lambda each: sum(each in line for line in lines))
    if 2 * sum(delimiter in line for line in lines[-6:]) > len(lines[-6:]):
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        ]
    else:
        rows = [
            [line.strip()] if is_image(line.strip()) else line.strip().rsplit(None, 1)
            for line in text.split("\n")
        ]
    rows = [row for row in rows if any(row) and not (row[0].startswith("#") and not is_image(row[0]))]
    is_wide = any(row[1:] for row in rows[-5:])
    while is_wide and len(rows) > 1 and not any(rows[0][1:]) and not is_image(rows[0][0]):
        del rows[0]  # A title.
    return rows[0], rows, False


def _read(inventory: Inventory, file: str) -> Table | None:
    try:
        header, rows, has_header = _cells(inventory.text(file, -1))
        rows = [[*row, *[""] * (len(header) - len(row))] for row in rows]
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError, csv.Error):
        return None
    ways: dict[tuple[int, str], set[str]] = {}
    for row in (seen := few(rows, 40)):
        for column, cell in enumerate(row[: len(header)]):
            for root, image in _matches(inventory, cell).items():
                ways.setdefault((column, root), set()).add(image)

    def merit(way: tuple[int, str]) -> tuple[Any, ...]:
        near = nearness(file, way[1])
        return (
            len(ways[way]),
            is_image(str(rows[-1][way[0]])),
            bool(header[way[0]]),
            way[1] != "*",
            near,
            -way[0],
        )

    if not ways:
        return None
    column, root = max(ways, key=merit)
    images = [_matches(inventory, row[column]).get(root, "") for row in rows]
    if not has_header and not images[0]:
        has_header, rows, images = True, rows[1:], images[1:]
    if 2 * sum(map(bool, images)) <= len(images) or 2 * len(ways[column, root]) < min(len(seen), 5):
        return None
    names = header if has_header else [f"column {number + 1}" for number in range(len(header))]
    is_plain = not has_header and column == 0 and len(names) <= 2 and is_image(str(rows[0][0]))
    names = ["path", "label"][: len(names)] if not has_header and column == 0 and len(names) <= 2 else names
    columns = {name: [row[place] for row in rows] for place, name in enumerate(names) if place != column}
    stems = list(map(stem, images))
    for name, values in list(columns.items()):
        texts = list(map(str, values))
        is_empty = not any(texts) and (name.lower() not in LABEL_COLUMNS or split_of(file) == "test")
        counts = len(rows) > 9 or _ROW_NUMBERS.fullmatch(name)
        is_count = (
            counts and texts[0] in ("0", "1") and texts == [str(int(texts[0]) + n) for n in range(len(rows))]
        )
        if (
            (is_count and not (has_header and name.lower() in LABEL_COLUMNS))
            or (texts == stems and _ROW_NUMBERS.fullmatch(name))
            or is_empty
        ):
            del columns[name]
    bare = {
        extension(image)
        for image, row in zip(images, rows, strict=True)
        if image and not is_image(str(row[column]))
    }
    is_exact = all(
        below(image, root).removesuffix("".join(bare))
        == str(row[column]).replace("\\", "/").removeprefix("./")
        for image, row in zip(images, rows, strict=True)
    )
    is_readable = (
        (has_header or is_plain)
        and root != "*"
        and is_exact
        and isinstance(rows[0][column], str)
        and bool(names[column])
    )
    return Table(file, columns, names[column], images, root, "".join(bare), is_readable)


def _matches(inventory: Inventory, cell: Any) -> dict[str, str]:
    """The image that a cell would name, for each folder that it might start from."""
    name = str(cell).replace("\\", "/").removeprefix("./") if isinstance(cell, str | int) else ""
    has_ending = is_image(name)
    images = inventory.by_stem.get(stem(name) if has_ending else base_name(name), [])
    found = {}
    for image in images:
        path = f"/{image if has_ending else image.rpartition('.')[0]}"
        if path.endswith(f"/{name}"):
            found[path[1 : -len(name) - 1]] = image
        if len(images) == 1 or (
            not found and "/" in name and path.endswith("/" + "/".join(name.split("/")[-2:]))
        ):
            found.setdefault("*", image)  # Wherever it lies.
    return found


def _add(inventory: Inventory, table: Table, looks: Looks) -> None:
    columns, root = dict(table.columns), common_folder(table.images)
    name = split_of(table.file) or split_of(root) or "train"
    splits = [split_of(parent(image)) or name for image in table.images] if not split_of(table.file) else []
    for key, values in table.columns.items():
        if all(role(each) and not without_role(each) for each in set(map(str, values))):
            splits = [split_of(each) for each in columns.pop(key)]
    folders = [below(parent(image), root).partition("/")[0] for image in table.images]
    has_classes = len(set(folders)) > 1 and all(folders) and not any(map(role, set(folders)))
    files = {key: found for key, values in columns.items() if (found := _files(inventory, table, values))}
    fields = fields_of({key: values for key, values in columns.items() if key not in files})
    stems = {re.sub(r"\d+", "", each) for each in set(folders)}
    is_batched = bool(columns) and len(stems) == 1  # part1, part2
    is_told = any(  # A column gives each folder a value of its own.
        len(set(zip(folders, map(str, values), strict=True)))
        == len(set(folders))
        == len(set(map(str, values)))
        and fields.get(key, {}).get("as") != "text"
        for key, values in columns.items()
    )
    adds_folders = has_classes and not (is_batched or is_told or files)
    if adds_folders:
        columns["folder"], field = folders, {"from": "folder", "as": "class"}
        fields = fields | {"folder": field} if "label" in fields else {"label": field} | fields
    if len(set(table.images)) < len(table.images) and not any(f["as"] == "text" for f in fields.values()):
        inventory.refuse(
            "it has several rows for one image, and a sample needs all its labels in one", [table.file]
        )
        return
    for key, found in files.items():
        kind = "mask" if any(map(looks.is_mask_of, found[:5], table.images)) else "image"
        fields[key] = {"from": key, "as": kind}
        held = (value for each in found[:20] for value in np.unique(looks[each].values).tolist())
        if kind == "mask" and set(held) == {0, 255}:
            fields[key]["label_map"] = {0: 0, 255: 1}
        inventory.use(found)
    if table.is_readable and len(set(splits)) < 2 and not adds_folders:
        source: dict[str, Any] = {"type": "manifest", "path": inventory.top / table.file}
        source |= {"root": inventory.top / table.root} if table.root != parent(table.file) else {}
        source |= {"suffix": table.suffix} if table.suffix else {}
        source |= label_keys(
            fields, {"from": table.path_column, "as": "image"}, "path_column", "label_column"
        )
        inventory.add(
            splits[0] if splits else name,
            Dataset(_with_classes(inventory, source, fields, columns), table.images),
            [table.file],
        )
        return
    rows = zip(splits or [name] * len(folders), table.images, *(columns | files).values(), strict=True)
    for split, group in sorted(
        grouped(rows, lambda row: row[0]).items(), key=lambda item: item[0] != "train"
    ):
        source = {"type": "manifest", "root": inventory.top}
        source |= label_keys(
            fields, {"from": table.path_column or "path", "as": "image"}, "path_column", "label_column"
        )
        listed = [[table.path_column or "path", *columns], *(list(row[1:]) for row in group)]
        dataset = Dataset(
            _with_classes(inventory, source, fields, columns), [row[1] for row in group], listed
        )
        inventory.add(split, dataset, [table.file])


def _files(inventory: Inventory, table: Table, values: list[Any]) -> list[str]:
    """The further images that a column names."""
    found = [_matches(inventory, value) for value in values] if is_image(str(values[0])) else [{}]
    images = [each.get(table.root) or each.get("*", "") for each in found]
    table.is_readable &= not all(images) or all(table.root in each for each in found)
    return images if all(images) else []


def _with_classes(
    inventory: Inventory, source: dict[str, Any], fields: dict[str, Any], columns: dict[str, list[Any]]
) -> dict[str, Any]:
    """A later split reads its columns as the training set does, and takes its classes."""
    train = inventory.datasets.get("train")
    if train and train.source["type"] == "manifest" and train.source.get("labels", True) and fields:
        theirs = train.source.get("fields", {})
        origins = [
            c
            for f in list(theirs.values())[1:]
            for c in ([f["from"]] if isinstance(f["from"], str) else f["from"])
        ]
        if theirs and sorted(origins) == sorted(columns):
            image = {
                "from": source.pop("path_column", None) or source["fields"]["image"]["from"],
                "as": "image",
            }
            source.pop("label_column", None)
            source["fields"] = theirs | {"image": image}
        elif "fields" in source and [train.source.get("label_column")] == list(columns):
            # One image of each class would pass for captions.
            source["path_column"] = source.pop("fields")["image"]["from"]
            source["label_column"] = train.source["label_column"]
        return source | ({"classes": "train"} if "classes" in train.source else {})
    first = next((field for field in fields.values() if field["as"] in ("class", "multi_hot")), None)
    if first and isinstance(first["from"], str):
        cells = {str(cell).strip() for cell in columns[first["from"]]} - {""}
        names = {word.strip() for cell in cells for word in cell.split(first.get("separator", "\n"))} - {""}
        is_named = not any(re.fullmatch(r"[-+.\d]+|\[.*|true|false|n/?a|nan", each, re.I) for each in names)
        differ_in_case = len({each.casefold() for each in names}) < len(names)
        if is_named and not differ_in_case:  # Or the source should judge them.
            source["classes"] = ordered(names)
    return source


def _flat_validation(inventory: Inventory, tables: list[Table], files: list[str]) -> list[Table]:
    """Labels for a flat validation set that name the training set's class folders. Gives the other tables."""
    splits = grouped(inventory.images(), lambda image: split_of(parent(image)))
    training = splits.pop("train", [])
    classes = set(class_folders(training)[1]) - {""} if training else set()
    found: dict[str, tuple[str, list[str], list[str]]] = {}
    for name, images in splits.items() if len(classes) > 1 else ():
        if not name or len(set(map(parent, images))) > 1:
            continue
        for table in tables:
            for values in table.columns.values() if sorted(table.images) == images else ():
                labels = [
                    str(value) if str(value) in classes else str(value).partition(" ")[0] for value in values
                ]
                if classes.issuperset(labels):
                    found[name] = table.file, table.images, labels
        # A class on each line, in the order of the images' names.
        for file in files if name not in found else ():
            lines = inventory.text(file, 1 << 26).split() if split_of(file) == name else []
            if len(lines) == len(images) and classes.issuperset(lines):
                found[name] = file, sorted(images, key=lambda image: (len(image), image)), lines
    for name, (file, images, labels) in found.items():
        source = {"type": "manifest", "root": inventory.top, "classes": "train"}
        rows: list[list[Any]] = [["path", "label"], *map(list, zip(images, labels, strict=True))]
        inventory.add(name, Dataset(source, images, rows), [file])
    if not found:
        return tables
    boxed = [table for table in tables if not table.columns or _has_only_boxes(table, classes)]
    boxes = [table.file for table in boxed] + [
        f for f in inventory.ending_in(".xml") if stem(f) in inventory.by_stem
    ]
    inventory.pass_over("boxes and lists of images that have a class", boxes)
    return [table for table in tables if table.file in inventory.unplaced]


def _has_only_boxes(table: Table, classes: set[str]) -> bool:
    words = Counter(word for values in table.columns.values() for word in str(values[0]).split())
    return all(word in classes or word.isdigit() for word in words) and (
        not table.is_readable or words.total() > 3
    )
