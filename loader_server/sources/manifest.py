"""A CSV or JSON Lines file that lists images, and their labels or other fields."""

import contextlib
import io
import os
import posixpath
from array import array
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

import xxhash

from loader_protocol.hashing import digest
from loader_server.config.fields import Location, OneOrMore, locate
from loader_server.errors import ServerError
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import Context, EncodedSource, Source
from loader_server.sources.fields.columns import Columns
from loader_server.sources.fields.source import FieldsSource
from loader_server.sources.fields.spec import FieldSpec, FieldsSpec
from loader_server.sources.fields.values import cell_of
from loader_server.sources.files import FileSource
from loader_server.sources.labels.column import Labels
from loader_server.sources.names import Names
from loader_server.sources.rows import RowError, Rows
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.urls import is_url, redact


@dataclass
class _Paths:
    names: Names = field(default_factory=Names)
    url: str = ""
    """One of them that is a URL."""

    def add(self, name: str) -> None:
        self.names.append(name)
        if is_url(name):
            self.url = name


@dataclass
class _Index:
    images: _Paths = field(default_factory=_Paths)
    labels: Labels = field(default_factory=Labels)
    lines: "array[int]" = field(default_factory=lambda: array("I"))
    names_digest: str = ""
    """Stands for the images' names, without the folders of absolute ones."""
    files: dict[str, _Paths] = field(default_factory=dict)
    """For each further field that has a file."""
    columns: Columns = field(default_factory=Columns)
    comments: int = 0


class ManifestSpec(FieldsSpec):
    replaced_keys = ("path_column", "label_column")

    type: Literal["manifest"]
    path: Location
    root: Location | None = None
    path_column: str | None = None
    label_column: OneOrMore[str] | None = None
    suffix: str = ""

    @property
    def place(self) -> str:
        return self.path

    def ways(self, name: str) -> list[list[str]]:
        return [[]]  # `from` is the column that names the file.

    def neighbours(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError, ServerError):
            list_folder = self.storage().entries if is_url(folder) else os.listdir
            return run_in_subprocess(lambda: sorted(list_folder(folder)), is_url(folder))
        return []

    def classes_at(self, place: str) -> list[str]:
        def read() -> list[str]:
            index = self._read(place)
            return (index.columns if self.fields else index.labels).class_names()

        with contextlib.suppress(ServerError):
            return run_in_subprocess(read, is_url(place))
        return []

    def open(self, context: Context) -> Source:
        index = run_in_subprocess(lambda: self._read(self.path), is_url(self.path))

        def where(row: int) -> str:
            return f"{self.path}, line {index.lines[row]}"

        source = self._files(index.images, where(0))
        source.left_out["rows that start with #, as comments do"] = index.comments
        if self.fields:
            files = {name: self._files(paths, where(0)) for name, paths in index.files.items()}
            files[self.first_image] = source
            return FieldsSource(self, context, files, index.columns, where, index.names_digest)
        source.labels, source.classes = index.labels.settle(self, context, where)
        source.fingerprint = digest(index.names_digest, source.labelling())
        return source

    def _files(self, paths: _Paths, first_row: str) -> EncodedSource:
        source = FileSource(self._root, paths.names, self.storage())
        if paths.url:
            source.expect_urls(paths.url)
        if not source.spot_check():
            ending = '`template: "{}.jpg"` in the field' if self.fields else "`suffix: .jpg`"
            raise ServerError(
                f"{first_row}: cannot find {source.name(0)}, or any other listed file that was tried. Write "
                f"`root: FOLDER` if the paths start elsewhere, or {ending} if they lack an extension."
            )
        return source

    @property
    def _root(self) -> str:
        return self.root or posixpath.dirname(self.path)

    def _read(self, path: str) -> _Index:
        try:
            with io.TextIOWrapper(self.storage().open(path), "utf-8-sig", newline="") as file:
                rows = self._rows(file)
                index = self._index(rows, Progress(redact(path), "rows"))
                index.comments = rows.comments
        except RowError as error:
            raise ServerError(f"{path}, line {rows.line}: {error}") from None
        except UnicodeError:
            raise ServerError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.") from None
        except OSError as error:
            raise ServerError(f"cannot read {path}: {error.strerror or error}.") from None
        if not index.images.names:
            raise ServerError(f"{path} lists no images.")
        return index

    def _rows(self, file: TextIO) -> Rows:
        if not self.fields:
            return Rows(file, self.path_column, self.label_column if self.labels else [])
        fields = self.fields.values()
        return Rows(
            file,
            self.fields[self.first_image].origin[0],
            [column for each in fields for column in each.origin],
            [
                each.origin[0]
                for each in fields
                if each.kind not in ("int", "float") and len(each.origin) == 1
            ],
            [column for each in fields if "default" in each.model_fields_set for column in each.origin],
        )

    def _index(self, rows: Rows, progress: Progress) -> _Index:
        index, hasher = _Index(), xxhash.xxh3_64()
        names, image = index.images.names, self.fields[self.first_image] if self.fields else None
        for text, values in rows:
            name = self._name(text, image)
            if "." not in name and "/" not in name and names and is_image(names[0]):
                raise RowError(f"{name!r:.60} is not an image's path, as those above are. Remove the row.")
            absolute = name.startswith("/") or is_url(name)
            hasher.update(
                f"{posixpath.basename(name) if absolute else name}\0".encode(errors="surrogatepass")
            )
            index.images.add(name)
            index.lines.append(rows.line)
            if image:
                self._add_fields(index, values, image, rows.is_json)
            else:
                self._add_label(index, ["" if value is None else value for value in values])
            progress.add()
        index.names_digest = hasher.hexdigest()
        if self.labels and len(self.label_column or ()) > 1:
            index.labels.names = list(self.label_column or ())
        return index

    def _add_label(self, index: _Index, values: list[Any]) -> None:
        if len(index.lines) > 1 and bool(values) != bool(index.labels.width):
            raise RowError("either every row has a label, or none. Write `labels: false` to use none.")
        try:
            if values:
                index.labels.add(values[0] if len(values) == 1 else values)
        except ValueError as error:
            raise RowError(f"it {error}.") from None

    def _add_fields(self, index: _Index, values: list[Any], image: FieldSpec, typed: bool) -> None:
        end = 0
        for name, each in self.fields.items():
            cells = values[end : (end := end + len(each.origin))]
            if each is image:
                continue
            if each.is_binary or each.template:
                if type(cells[0]) not in (str, int) or not (text := str(cells[0]).strip()):
                    raise RowError(f"the field {name!r} has no path. Fill it in, or remove the row.")
                if name not in index.files:
                    index.files[name] = _Paths()
                index.files[name].add(self._name(text, each))
                continue
            try:
                index.columns.add(name, each, cell_of(each, cells, typed))
            except ValueError as error:
                raise RowError(str(error)) from None

    def _name(self, text: str, of_field: FieldSpec | None) -> str:
        if not text or "\0" in text:
            raise RowError("it has no path. Fill it in, or remove the row.")
        name = text.replace("\\", "/").removeprefix("./")
        if of_field and of_field.template:
            name = of_field.template.replace("{}", name).removeprefix("./")
        elif not name.endswith(self.suffix) and (of_field is None or of_field.kind == "image"):
            name += self.suffix
        if name.startswith(("~/", "file://")):
            return locate(name, "/")
        if name.startswith("../") and is_url(self._root):  # Object stores do not resolve the dots.
            scheme, _, root = self._root.partition("://")
            return f"{scheme}://{posixpath.normpath(f'{root}/{name}')}"
        return name
