"""Decides from a column's values what kind of field it is."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from loader_server.sources.labels.column import are_captions, as_number
from loader_server.sources.rows import LABEL_COLUMNS

Fields = dict[str, dict[str, Any]]

HAS_PLACES = "boxes or outlines, which are read only from COCO and YOLO files"

_TEXT = re.compile(r"caption|text|txt|prompt|sentence|description|comment|title", re.IGNORECASE)
_PLACES = re.compile(
    r"b?box(es)?|[xy][ _]?(min|max|[012]|cent(er|re))|encoded_?pixels|rle|polygons?|points", re.I
)


def marks_places(name: str, value: Any) -> bool:
    """Boxes, outlines and points are wrong after a crop, unless their source knows what they are."""
    if _PLACES.fullmatch(name):
        return True
    if isinstance(value, dict):
        return any(marks_places(str(key), item) for key, item in value.items())
    if isinstance(value, list):
        return any(marks_places("", item) for item in value[:1])
    # Run lengths, or a class and its box.
    is_runs = isinstance(value, str) and re.fullmatch(r"(\S+ )?(\d+ \d+ ){2,}", f"{value} ")
    return bool(is_runs) and not re.search("label|class|tag|target|attribute|categor", name, re.IGNORECASE)


def fields_of(columns: Mapping[str, Sequence[Any]]) -> Fields:
    cells = {name: ["" if value is None else value for value in values] for name, values in columns.items()}
    marks = [
        name for name, values in cells.items() if all(as_number(str(value)) in (0, 1) for value in values)
    ]
    fields = {name: {"from": name} | field_of(name, values) for name, values in cells.items()}
    if len(marks) > 1 and not any(name.lower() in LABEL_COLUMNS for name in cells):
        sums = {
            sum(as_number(str(value)) or 0 for value in row)
            for row in zip(*map(cells.get, marks), strict=True)
        }
        label = {"from": marks, "as": "class" if sums == {1} else "multi_hot"}
        return {"label": label} | {name: field for name, field in fields.items() if name not in marks}

    def rank(name: str) -> tuple[bool, int]:
        """The first label gives the dataset's classes."""
        count = len(set(map(str, cells[name]))) if fields[name]["as"] == "class" else len(cells[name]) + 1
        return name.lower() not in LABEL_COLUMNS, count

    return {name: fields[name] for name in sorted(fields, key=rank)}


def field_of(name: str, values: Sequence[Any]) -> dict[str, Any]:
    filled = [value for value in values if value != ""]
    blank = {"default": ""} if len(filled) < len(values) else {}
    if any(isinstance(value, list | dict) for value in filled):
        items = [item for value in filled for item in (value if isinstance(value, list) else [value])]
        is_label = all(isinstance(item, str) for item in items) or name.lower() in LABEL_COLUMNS
        is_label = is_label and all(isinstance(item, str | int) for item in items) and not _TEXT.search(name)
        return {"as": "multi_hot" if is_label else "json"} | blank
    texts = [str(value).strip() for value in filled]
    distinct, is_label = set(texts), name.lower() in LABEL_COLUMNS
    if _TEXT.search(name) and not any(as_number(text) is not None for text in texts[:1]):
        return {"as": "text"} | blank
    if texts and all(re.fullmatch(r"\[(\s*['\"].*)?\]", text) for text in distinct):
        return {"as": "multi_hot"}
    if separator := _separator(distinct, name.lower().endswith(("labels", "tags", "classes", "genres"))):
        return {"as": "multi_hot", "separator": separator}
    if blank:
        return {"as": "class"} if is_label else {"as": "text"} | blank
    if all(as_number(text) is not None for text in distinct):
        is_whole = all(isinstance(as_number(text), int) for text in distinct)
        return {"as": "float" if not is_whole else "class" if is_label else "int"}
    is_ids = not is_label and len(texts) > 20 and len(distinct) > 0.9 * len(texts)
    return {"as": "text" if is_ids or are_captions(distinct, len(texts)) else "class"}


def _separator(cells: set[str], is_plural: bool) -> str | None:
    """`rust scab` is two labels where they also stand alone or in other company, and `golden retriever` is one."""
    for separator in "|;, ":
        rows = [[word.strip() for word in cell.split(separator) if word.strip()] for cell in cells]
        joined = Counter(word for row in rows if len(row) > 1 for word in row)
        alone = joined.keys() & cells
        recur = len(joined) < len(cells) and len(set(map(len, rows))) > 2 and max(map(len, joined)) < 30
        is_short = separator != " " and all(len(word.split()) < 3 for word in joined)
        is_numbers = separator != "," and all(word.isdigit() for word in joined)
        shared = is_short and (bool(alone) or max(joined.values(), default=0) > 1 or separator != ",")
        stand_alone = 2 * len(alone) + is_plural > len(joined)
        orders, sets = set(map(tuple, rows)), set(map(frozenset, rows))
        is_reordered = len(sets) < len(orders) and len(joined) <= len(cells)
        if joined and (stand_alone or is_reordered or is_numbers or shared or (recur and len(joined) < 100)):
            return separator
    return None


def label_keys(fields: Fields, image: dict[str, Any], image_key: str, label_key: str) -> dict[str, Any]:
    """A source's keys. Samples are dicts only where `(image, label)` would not do."""
    plain = {image_key: image["from"]}
    if not fields:
        return plain | {"labels": False}
    [first, *others] = fields.values()
    if not others and first["as"] in ("class", "int", "float") and isinstance(first["from"], str):
        return plain | {label_key: first["from"]}
    return {
        "fields": {"image": image}
        | {f"{name}_2" if name == "image" else name: f for name, f in fields.items()}
    }
