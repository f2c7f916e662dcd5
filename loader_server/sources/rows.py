"""Reads the path and other cells from each row of a CSV or JSON Lines file, as people save them."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from loader_protocol.text import suggest
from loader_server.sources.storage.listing import is_image

PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img", "url")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "target", "category")

MAX_LINE = 1 << 20
_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")


class RowError(Exception):
    """What is wrong with the line that was read last."""


def find_column(wanted: str | None, usual: Sequence[str], columns: Sequence[str]) -> int | None:
    """Letter case, spaces and underscores do not count, unless they tell two columns apart."""
    if wanted in columns and columns.count(wanted) == 1:
        return columns.index(wanted)
    plain = [_plain(column) for column in columns]
    for name in usual if wanted is None else [_plain(wanted)]:
        if plain.count(name) > 1:
            raise RowError(f"there are two columns called {columns[plain.index(name)]!r}.")
        if name in plain:
            return plain.index(name)
    return None


def find_labels(wanted: Sequence[str] | None, columns: Sequence[str], others: Sequence[str]) -> list[int]:
    """`others` are the columns that might hold labels."""
    if wanted is None:
        if (column := find_column(None, LABEL_COLUMNS, columns)) is None and others:
            raise RowError(
                f"no column is called label. Write `label_column: NAME` ({', '.join(others[:20]):.300}), "
                "or `labels: false` to use none."
            )
        return [] if column is None else [column]
    found = [find_column(name, (), columns) for name in wanted]
    if None in found:
        missing = wanted[found.index(None)]
        raise RowError(f"there is no column {missing!r}. {suggest(missing, columns):.300}")
    return [column for column in found if column is not None]


@dataclass
class Rows:
    file: TextIO
    path_column: str | None
    label_columns: Sequence[str] | None
    """None for the usual one. A row that ends before one of them gives None for it."""
    text_columns: Collection[str] = ()
    """Those of them that never hold numbers."""
    optional_keys: Collection[str] = ()
    """Those that a JSON object may lack."""
    line: int = 0
    is_json: bool = False
    comments: int = 0
    """How many rows below the header were taken for comments."""

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        lines = self._lines()
        head = list(itertools.islice(lines, _HEADER_LINES))
        first = next((text.lstrip() for text in head if not _is_blank_or_comment(text)), "")
        if not "".join(head).strip():
            return iter(())
        if re.match(r"\[\s*(\{|$)", first):
            self.line = 1
            raise RowError(
                "this is one JSON list. Write JSON Lines: an object on each line, with no brackets."
            )
        self.is_json = first[:1] == "{"
        return self._objects(itertools.chain(head, lines)) if self.is_json else self._cells(head, lines)

    def _lines(self) -> Iterator[str]:
        for number, text in enumerate(iter(lambda: self.file.readline(MAX_LINE + 1), ""), 1):
            if len(text) > MAX_LINE or "\0" in text:
                self.line = number
                raise RowError(
                    "this is not text in UTF-8. Save it as CSV UTF-8."
                    if "\0" in text
                    else f"it is longer than the {MAX_LINE:,} characters that a line may have."
                )
            yield text.removeprefix("\ufeff")  # Files that were joined have one at each seam.

    def _columns(self, header: list[str]) -> tuple[int, list[int]]:
        if (path := find_column(self.path_column, PATH_COLUMNS, header)) is None:
            wanted = self.path_column or "path"
            hint = suggest(wanted, filter(None, header))
            fix = "" if self.path_column else "Name the paths' with `path_column:`. "
            raise RowError(f"there is no column {wanted!r}. {fix}{hint:.300}")
        others = [name for column, name in enumerate(header) if name and column != path]
        return path, find_labels(self.label_columns, header, others)

    def _objects(self, lines: Iterator[str]) -> Iterator[tuple[str, list[Any]]]:
        decoder, known = json.JSONDecoder(object_pairs_hook=_unique), None
        for self.line, text in enumerate(lines, 1):
            if _is_blank_or_comment(text):
                continue
            try:
                row = decoder.decode(text)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "too large a value")
                raise RowError(f"it is not one whole JSON object ({problem}).") from None
            if not isinstance(row, dict):
                raise RowError('it should be an object such as {"path": "a.jpg", "label": "cat"}.')
            if (keys := list(row)) != known:
                absent = [name for name in self.optional_keys if find_column(name, (), keys) is None]
                known, names = keys, keys + absent
                path, labels = self._columns(names)
            if type(name := row[keys[path]]) not in (str, int):
                raise RowError(f"the path should be text, not {name!r:.60}.")
            yield str(name).strip(), [row.get(names[column]) for column in labels]

    def _cells(self, head: list[str], rest: Iterator[str]) -> Iterator[tuple[str, list[Any]]]:
        skipped, delimiter, header = self._layout(head)
        self.line = skipped
        path, labels = self._columns(header)
        as_text = {find_column(name, (), header) for name in self.text_columns}
        lines: Iterator[str] = itertools.chain(head[skipped:], rest)
        if delimiter == " ":  # A list such as Caffe's, where only the path may hold spaces.
            lines, delimiter = ("\t".join(text.rsplit(None, 1)) for text in lines), "\t"
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                self.line = skipped + reader.line_num
                cells = [cell.strip() for cell in row]
                is_comment = cells and cells[0].startswith("#") and not any(map(is_image, cells))
                if is_comment and 0 in as_text - {path} and any(cells[path : path + 1]):
                    is_comment = False  # A caption may start with a hashtag.
                self.comments += bool(is_comment) and cells != header
                if not any(cells) or cells == header or is_comment:
                    continue
                if any(cells[len(header) :]):
                    raise RowError(
                        f"it has {len(cells)} cells, and the header {len(header)}. Put a value that holds "
                        f"{delimiter!r} in double quotes."
                    )
                values = [cells[column] if column < len(cells) else None for column in labels]
                if delimiter == ";":  # Spreadsheets use semicolons where the comma is the decimal sign.
                    values = [
                        v.replace(",", ".")
                        if v and column not in as_text and _DECIMAL_COMMA.fullmatch(v)
                        else v
                        for column, v in zip(labels, values, strict=True)
                    ]
                yield cells[path] if path < len(cells) else "", values
        except csv.Error as error:
            self.line += 1
            raise RowError(f"a quote is not closed, or text follows it ({error}).") from None

    def _layout(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The lines before the data, the delimiter and the header. Titles above the header are passed over."""
        widest: tuple[int, str, list[str]] = (1, ",", [])
        for number, text in enumerate(head, 1):
            self.line = number
            ways = sorted(((d, _split(text, d)) for d in _DELIMITERS), key=lambda way: -len(way[1]))
            for delimiter, cells in ways:
                if find_column(self.path_column, PATH_COLUMNS, cells) is not None:
                    return number, delimiter, cells
            for delimiter, cells in [*ways, (" ", text.rsplit(None, 1))]:
                if any(map(is_image, cells)) and not text.startswith("#"):
                    if len(widest[2]) >= len(cells) and (len(cells) > 1 or self.path_column):
                        return widest
                    if not is_image(cells[0]) or any(cells[2:]):
                        raise RowError("there is no header. Add a first line such as path,label.")
                    return number - 1, delimiter, ["path", "label"][: len(cells)]
            if sum(map(bool, ways[0][1])) > sum(map(bool, widest[2])):
                widest = (number, *ways[0])
        return widest


def _is_blank_or_comment(text: str) -> bool:
    return not text.strip() or text.lstrip().startswith(("#", "//"))


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _plain(column: str) -> str:
    return re.sub(r"[\s_#-]", "", column.casefold())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise RowError(f"the key {next(a for a, b in itertools.pairwise(keys) if a == b)!r} is there twice.")
    return row
