"""From a cell of a table, or a small file, to the value of one field.

A `ValueError` from here holds the rest of a sentence that starts with the field's name.
"""

import ast
import json
import re
import unicodedata
from typing import Any

from loader_server.sources.fields.spec import FieldSpec
from loader_server.sources.labels.column import MOST_FLOAT, as_number

SEPARATORS = re.compile(r"[,;|\t]")
_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[+-]?\.?\d[\d.]*(?:[eE][+-]?\d+)?""")
_LINE_END = re.compile(r"\r\n?|\n")


def cell_in_file(field: FieldSpec, data: bytes, name: str, ways: list[list[str]]) -> Any:
    """What a table would have in its cell, or None. `ways` lead to the values inside a JSON file."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("is not text in UTF-8. Save it as UTF-8")
    if not name.lower().endswith("json") or (field.kind == "json" and not any(ways)):
        return text
    whole, cells = _parsed(text), []
    for way in ways:
        value = whole
        for key in way:
            value = value.get(key) if isinstance(value, dict) else None
        cells.append(value)
    return cell_of(field, cells, typed=True)


def cell_of(field: FieldSpec, values: list[Any], typed: bool) -> Any:
    """One cell for all the columns in `from`. With `typed`, a string is only a string, and not JSON in text."""
    if len(values) > 1:
        return values
    [value] = values
    if field.kind == "json" and value is not None and (typed or not isinstance(value, str)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def value_of(field: FieldSpec, cell: Any) -> Any:
    """Text, a number or a list of numbers, a class, a list of classes, or what JSON holds."""
    if len(field.origin) > 1:
        cells = cell or [None] * len(field.origin)
        numbers = [
            _number(field, _present(field, each, name))
            for each, name in zip(cells, field.origin, strict=True)
        ]
        return _marked(field, numbers) if field.is_label else numbers
    if field.kind == "json" and is_blank(cell) and "default" in field.model_fields_set:
        return json.loads(json.dumps(field.default, default=str))
    if field.kind == "multi_hot" and cell is not None and field.default is None:
        return _labels(field, cell)  # An empty cell has none of the classes.
    cell = _present(field, cell)
    if field.kind == "json":
        return _parsed(cell)
    if field.kind == "multi_hot":
        return _labels(field, cell)
    if field.kind in ("int", "float"):
        cell = _listed(cell)
        return [_number(field, each) for each in cell] if isinstance(cell, list) else _number(field, cell)
    if isinstance(cell, list | dict | bytes):
        other = "bytes" if isinstance(cell, bytes) else "multi_hot" if field.kind == "class" else "json"
        raise ValueError(f"is {cell!r:.60}, not one {field.kind}. Write `as: {other}`")
    if field.kind == "class":
        return " ".join(str(cell).split())
    text = unicodedata.normalize("NFC", str(cell)).replace("\xa0", " ").strip()
    return (
        "\n".join(line.rstrip() for line in _LINE_END.split(text)) if "\n" in text or "\r" in text else text
    )


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _present(field: FieldSpec, cell: Any, column: str = "") -> Any:
    if not is_blank(cell):
        return cell
    if field.default is None:
        where = f" in {column!r}" if column else ""
        raise ValueError(f"has no value{where}. Fill it in, or give the field a `default:`")
    return field.default


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error}): {text!r:.60}") from None


def _listed(cell: Any) -> Any:
    """A list that JSON, Python or NumPy has written into a cell of text. NumPy prints no commas."""
    if not isinstance(cell, str) or not re.fullmatch(r"\[.*\]", text := cell.strip(), re.DOTALL):
        return cell
    items = _ITEM.findall(text)
    if _ITEM.sub("", text[1:-1]).strip(", \t\r\n"):
        raise ValueError(f"""is {text!r:.60}, which is not a list such as ["a", "b"] or [1, 2]""")
    try:
        return [_parsed(i) if i[0] == '"' else ast.literal_eval(i) if i[0] == "'" else i for i in items]
    except SyntaxError:
        raise ValueError(f"is {text!r:.60}, which has a stray backslash") from None


def _number(field: FieldSpec, cell: Any) -> int | float:
    number = as_number(str(cell).strip())
    if number is None:
        raise ValueError(f"is {cell!r:.60}, not a plain number such as 1234.5")
    if not abs(number) < (2**63 if field.kind == "int" else MOST_FLOAT):
        raise ValueError(f"is {cell!r:.60}, which is too large for `as: {field.kind}`")
    if field.kind == "int" and number % 1:
        raise ValueError(f"is {cell!r:.60}, not a whole number. Write `as: float`")
    return int(number) if field.kind == "int" else float(number)


def _marked(field: FieldSpec, numbers: list[int | float]) -> int | list[int]:
    """The places of the ones among one-hot columns."""
    if odd := set(numbers) - {0, 1}:
        raise ValueError(f"has {odd.pop():g} in a column that should hold 0 or 1. Write `as: float`")
    places = [place for place, number in enumerate(numbers) if number]
    if field.kind == "class" and len(places) != 1:
        raise ValueError(f"marks {len(places)} of its columns, and a class needs 1. Write `as: multi_hot`")
    return places if field.kind == "multi_hot" else places[0]


def _labels(field: FieldSpec, cell: Any) -> list[str]:
    if isinstance(cell := _listed(cell), list):
        if any(item is None or isinstance(item, list | dict) for item in cell):
            raise ValueError(f"is {cell!r:.60}, not a list of names or numbers")
        items = [str(item) for item in cell]
    else:
        items = str(cell).strip().splitlines()
        if field.separator:
            separator = None if field.separator == " " else field.separator.strip(" ")
            items = [item for line in items for item in line.split(separator)]
        elif odd := next((item for item in items if SEPARATORS.search(item) or len(item.split()) > 1), None):
            raise ValueError(f'is {odd!r:.60}. Say what stands between its labels, such as `separator: ","`')
    labels = [label for item in items if (label := " ".join(item.split()))]
    if len(set(labels)) < len(labels) and all(as_number(label) in (0, 1) for label in labels):
        raise ValueError(f"is {cell!r:.60}, which lists no classes. Write `as: float` for a row of marks")
    return list(dict.fromkeys(labels))
