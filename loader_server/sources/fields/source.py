"""Samples that are dicts. Each field has a file for each sample, or a column in the index."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from loader_protocol.generators import scramble
from loader_protocol.hashing import digest
from loader_server.errors import BadSample, ServerError
from loader_server.runtime.logs import Progress, log
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.field import Each, Field, Value, check_same_size
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, EncodedSource, SampleKey, Source, blaming_file
from loader_server.sources.fields.columns import Classes, Columns, MultiHot
from loader_server.sources.fields.spec import FieldSpec, FieldsSpec
from loader_server.sources.fields.values import cell_in_file, value_of
from loader_server.sources.segmentation.masks import MaskFiles, mask_reader
from loader_server.sources.storage.storage import each
from loader_server.sources.storage.urls import is_url, redact


class FieldsSource(Source):
    """The pixel cache keeps what the files hold, under all their versions. It never sees a column."""

    completes = True

    def __init__(
        self,
        spec: FieldsSpec,
        context: Context,
        files: Mapping[str, EncodedSource],
        columns: Columns,
        where: Callable[[int], str],
        names_digest: str,
    ) -> None:
        """`where` names a sample's row in an error."""
        self._fields, self._first = spec.fields, files[spec.first_image]
        self._files = {spec.first_image: self._first, **files}
        self._ways = {name: spec.ways(name) for name in files}
        self.size, self.field_names = self._first.size, tuple(self._files)
        self.min_chunk = max(file.min_chunk for file in files.values())
        self.reads_more_files = len(files) > 1
        self.left_out = self._first.left_out
        self.read_options = self._first.read_options
        if len(files) > 1:
            keys = {"kind", "label_map", "ignore"}
            self.read_options = digest(
                [
                    (name, spec.fields[name].model_dump(include=keys), f.read_options)
                    for name, f in self._files.items()
                ]
            )
        self._masks = {
            name: MaskFiles(files[name], mask_reader(field.label_map, field.ignore, spec, context))
            for name, field in spec.fields.items()
            if field.kind == "mask"
        }
        for name, masks in self._masks.items():
            run_in_subprocess(masks.look, is_url(files[name].name(0)))
        for name in columns.by_name.keys() - columns.given:
            if not spec.fields[name].is_label:
                warn_of_defaults(name, spec)
        self._columns = dict(columns.by_name)
        self._hashes: dict[str, NDArray[np.uint64]] = {}
        """What the files of a label held when its classes were numbered."""
        for name in (name for name in files if spec.fields[name].is_label):
            self._columns[name], self._hashes[name] = self._index_labels(name, where)
        self._labelled = {name: c for name, c in self._columns.items() if isinstance(c, Classes)}
        for name, column in self._labelled.items():
            column.settle(spec.for_label(name), _seeing(name, spec, context), where)
        self.target = self._labelled[spec.first_label] if spec.first_label else None
        _take_classes(self, self.target)
        self._described = [field.model_dump(exclude={"template", "kwargs"}) for field in spec.fields.values()]
        labels = sorted((name, column.digest()) for name, column in self._labelled.items())
        self.fingerprint = digest(names_digest, labels)

    def _index_labels(self, name: str, where: Callable[[int], str]) -> tuple[Any, NDArray[np.uint64]]:
        remote = is_url(self._files[name].name(0))

        def read(index: int) -> bytes | None:
            try:
                return self._content(name, index)
            except (BadSample, OSError) as error:
                raise ServerError(f"{where(index)} {error}.") from None

        def index_all() -> tuple[Any, NDArray[np.uint64]]:
            columns, hashes = Columns(), np.zeros(self.size, np.uint64)
            progress = Progress(f"the field {name!r}", "files", self.size)
            for index, data in enumerate(each(read, range(self.size), remote)):
                hashes[index] = xxhash.xxh3_64_intdigest(data or b"")
                try:
                    cell = self._cell(name, index, data)
                except ValueError as error:
                    raise ServerError(f"{self._files[name].name(index)} {error}.") from None
                try:
                    columns.add(name, self._fields[name], cell)
                except ValueError as error:
                    raise ServerError(f"{self._files[name].name(index)}: {error}") from None
                progress.add()
            return columns.by_name[name], hashes

        return run_in_subprocess(index_all, remote)

    @property
    def images(self) -> EncodedSource:
        return self._first

    def name(self, index: int) -> str:
        return self._first.name(index)

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        index, first = key.index, decode(key.index, self._first.read_bytes)
        fields: dict[str, Field] = {self.field_names[0]: first}
        for name in self.field_names[1:]:
            file = self._files[name]
            if name in self._masks:
                fields[name] = self._masks[name].read(index, *first.size)
            elif self._fields[name].kind == "image":
                with blaming_file(f"has the field {name!r} in {file.name(index)}"):
                    fields[name] = image = decode(index, file.read_bytes, first=False)
                check_same_size(first.size, image.size, f"its field {name!r} in {file.name(index)} is")
            else:
                fields[name] = Value(self._content(name, index))
        return Sample(fields)

    def _content(self, name: str, index: int) -> bytes | None:
        with blaming_file(f"has the field {name!r} in {self._files[name].name(index)}"):
            try:
                return self._files[name].read_bytes(index)
            except FileNotFoundError:
                if "default" not in self._fields[name].model_fields_set:
                    raise
        return None

    def _cell(self, name: str, index: int, data: bytes | None) -> Any:
        if data is None:
            return None
        return cell_in_file(self._fields[name], data, self._files[name].name(index), self._ways[name])

    def complete(self, sample: Sample, key: SampleKey) -> None:
        fields, index, seed = sample.fields, key.index, key.seed
        for name, field in self._fields.items():
            if name in self._files:
                if not isinstance(content := fields[name], Value) or field.kind == "image":
                    continue
                value = self._value_in_file(name, field, index, content.value)
            else:
                value = self._columns[name][index]
            if field.factory and (factory := field.built):
                seed = scramble(seed)
                value = factory(value.item() if isinstance(value, np.generic) else value, seed)
            elif field.kind == "json":
                value = Each(value)
            fields[name] = Value(value)

    def _value_in_file(self, name: str, field: FieldSpec, index: int, data: bytes | None) -> Any:
        if field.kind == "bytes":
            return data
        if field.is_label:
            if xxhash.xxh3_64_intdigest(data or b"") != self._hashes[name].item(index):
                raise ServerError(
                    f"has its {name!r} in {self._files[name].name(index)}, which has changed since the classes "
                    "were numbered. Restart the server."
                )
            return self._columns[name][index]
        try:
            value = value_of(field, self._cell(name, index, data))
        except ValueError as error:
            raise BadSample(
                f"has the field {name!r} in {self._files[name].name(index)}, which {error}"
            ) from None
        if field.kind in ("int", "float"):
            return np.array(value, np.int64 if field.kind == "int" else np.float32)[()]
        return value

    def columns(self) -> dict[str, NDArray[Any]]:
        return {}

    def arrange(self, outputs: dict[str, Any]) -> object:
        return {name: outputs[name] for name in self._fields}

    def lists(self) -> dict[str, Callable[[int], Any]]:
        if (target := self.target) is None:
            return {"paths": self.name}
        return {"paths": self.name, "targets": lambda index: target[index].tolist()}

    def content(self) -> str:
        files = [file.content() for file in self._files.values()]
        columns = [column.digest() for column in self._columns.values()]
        return digest(list(self._fields), self._described, files, columns)

    def file_version(self, index: int) -> bytes:
        version = self._first.file_version(index)
        for name in self.field_names[1:]:
            try:
                version += b"\0" + self._files[name].file_version(index)
            except FileNotFoundError:  # The field's default stands in, or the read raises.
                version += b"\0"
        return version

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        for file in self._files.values():
            file.refresh(indices, pass_count)

    def make_versions_last(self) -> None:
        for file in self._files.values():
            file.make_versions_last()

    def is_being_written(self, index: int) -> bool:
        return any(file.is_being_written(index) for file in self._files.values())

    def read_ahead(self, indices: Sequence[int]) -> None:
        for file in self._files.values():
            file.read_ahead(indices)

    def labelled_by(self, name: str) -> Classes | None:
        return self._labelled.get(name)


def warn_of_defaults(name: str, spec: FieldsSpec) -> None:
    log.warning(
        "%s: found no value for the field %r, only its `default`. Check its `from`.", redact(spec.place), name
    )


def _take_classes(source: Source, column: Classes | None) -> Source:
    source.classes = column.classes if column else ()
    source.labels = None if column is None or isinstance(column, MultiHot) else column.labels
    return source


def _seeing(name: str, spec: FieldsSpec, context: Context) -> Context:
    """A context in which the labels of each other dataset are those of its field with this name."""

    def source_of(dataset: str) -> Source:
        source = context.source_of(dataset)
        column = source.labelled_by(name) if isinstance(source, FieldsSource) else None
        if column is None and name == spec.first_label:
            return source
        return _take_classes(copy.copy(source), column)

    return dataclasses.replace(context, source_of=source_of)
