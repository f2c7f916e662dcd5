"""A CSV or JSON Lines file that lists images and their labels."""

import contextlib
import io
import os
import posixpath
from array import array
from dataclasses import dataclass, field
from typing import Literal

import xxhash

from loader_protocol.hashing import digest
from loader_server.config.fields import Location, OneOrMore, locate
from loader_server.errors import ServerError
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import Context, Source
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import LabelledSpec
from loader_server.sources.labels.column import Labels
from loader_server.sources.names import Names
from loader_server.sources.rows import RowError, Rows
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.urls import is_url


@dataclass
class _Index:
    names: Names = field(default_factory=Names)
    labels: Labels = field(default_factory=Labels)
    lines: "array[int]" = field(default_factory=lambda: array("I"))
    url: str = ""
    """One of the paths that are URLs."""
    names_digest: str = ""
    """Stands for the names, without the folders of absolute ones."""


class ManifestSpec(LabelledSpec):
    type: Literal["manifest"]
    path: Location
    root: Location | None = None
    path_column: str | None = None
    label_column: OneOrMore[str] | None = None
    suffix: str = ""

    @property
    def place(self) -> str:
        return self.path

    def neighbours(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError, ServerError):
            list_folder = self.storage().entries if is_url(folder) else os.listdir
            return run_in_subprocess(lambda: sorted(list_folder(folder)), is_url(folder))
        return []

    def classes_at(self, place: str) -> list[str]:
        with contextlib.suppress(ServerError):
            return run_in_subprocess(lambda: self._read(place).labels.class_names(), is_url(place))
        return []

    def open(self, context: Context) -> Source:
        index = run_in_subprocess(lambda: self._read(self.path), is_url(self.path))
        source = FileSource(self._root, index.names, self.storage())
        if index.url:
            source.expect_urls(index.url)
        if not source.spot_check():
            raise ServerError(
                f"{self.path}, line {index.lines[0]}: cannot find {source.name(0)}, or any other listed file "
                "that was tried. Write `root: FOLDER` if the paths start elsewhere, or `suffix: .jpg` if they "
                "lack one."
            )
        source.labels, source.classes = index.labels.settle(
            self, context, lambda row: f"{self.path}, line {index.lines[row]}"
        )
        source.fingerprint = digest(index.names_digest, source.labelling())
        return source

    @property
    def _root(self) -> str:
        return self.root or posixpath.dirname(self.path)

    def _read(self, path: str) -> _Index:
        try:
            with io.TextIOWrapper(self.storage().open(path), "utf-8-sig", newline="") as file:
                rows = Rows(file, self.path_column, self.label_column if self.labels else [])
                index = self._index(rows, Progress(path, "rows"))
        except RowError as error:
            raise ServerError(f"{path}, line {rows.line}: {error}") from None
        except UnicodeError:
            raise ServerError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.") from None
        except OSError as error:
            raise ServerError(f"cannot read {path}: {error.strerror or error}.") from None
        if not index.names:
            raise ServerError(f"{path} lists no images.")
        return index

    def _index(self, rows: Rows, progress: Progress) -> _Index:
        index, hasher = _Index(), xxhash.xxh3_64()
        for text, values in rows:
            name = self._name(text)
            if "." not in name and "/" not in name and index.names and is_image(index.names[0]):
                raise RowError(f"{name!r:.60} is not an image's path, as those above are. Remove the row.")
            if is_url(name):
                index.url = name
            absolute = name.startswith("/") or is_url(name)
            hasher.update(
                f"{posixpath.basename(name) if absolute else name}\0".encode(errors="surrogatepass")
            )
            index.names.append(name)
            index.lines.append(rows.line)
            if len(index.names) > 1 and bool(values) != bool(index.labels.width):
                raise RowError("either every row has a label, or none. Write `labels: false` to use none.")
            try:
                if values:
                    index.labels.add(values[0] if len(values) == 1 else values)
            except ValueError as error:
                raise RowError(f"it {error}.") from None
            progress.add()
        index.names_digest = hasher.hexdigest()
        if self.labels and len(self.label_column or ()) > 1:
            index.labels.names = list(self.label_column or ())
        return index

    def _name(self, text: str) -> str:
        if not text or "\0" in text:
            raise RowError("it has no path. Fill it in, or remove the row.")
        name = text.replace("\\", "/").removeprefix("./")
        if not name.endswith(self.suffix):
            name += self.suffix
        if name.startswith(("~/", "file://")):
            return locate(name, "/")
        if name.startswith("../") and is_url(self._root):  # Object stores do not resolve the dots.
            scheme, _, root = self._root.partition("://")
            return f"{scheme}://{posixpath.normpath(f'{root}/{name}')}"
        return name
