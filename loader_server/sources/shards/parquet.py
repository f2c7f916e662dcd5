"""Parquet files with a column of encoded images, as Hugging Face datasets have.

Parquet is read by compressed pages of many rows, so the images are copied once to a flat file.
"""

import json
from typing import Any, BinaryIO, Literal

from loader_protocol.text import suggest
from loader_server.config.fields import Location, OneOrMore
from loader_server.errors import ServerError
from loader_server.sources.fields.values import cell_of
from loader_server.sources.rows import LABEL_COLUMNS, RowError, find_column, find_labels
from loader_server.sources.shards.index import MAX_FILE_BYTES, FlatCopy, ShardIndex
from loader_server.sources.shards.source import ShardedSpec

_BATCH_ROWS = 64


class ParquetSpec(ShardedSpec):
    paths_key = "files"
    suffixes = (".parquet", ".parq")
    threaded = True
    replaced_keys = ("image_column", "label_column")

    type: Literal["parquet"]
    files: OneOrMore[Location]
    image_column: str | None = None
    label_column: OneOrMore[str] | None = None

    def scan(self, file: BinaryIO, copy: FlatCopy) -> ShardIndex:
        try:
            import pyarrow.parquet
        except ImportError:
            raise ServerError(
                "reading parquet needs pyarrow: pip install 'loader-server[parquet]'."
            ) from None
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            return self._copy_fields(table, copy) if self.fields else self._copy_images(table, copy)
        except RowError as error:
            raise ValueError(f"cannot be used: {error}") from None
        except pyarrow.ArrowException as error:
            raise ValueError(f"is not a whole parquet file ({error}). Fetch or write it again.") from None

    def _copy_images(self, table: Any, copy: FlatCopy) -> ShardIndex:
        schema = table.schema_arrow
        features = _features(schema)
        image, labels = self._image_column(schema), self._label_columns(schema, features)
        index = ShardIndex(copied=True)
        index.classes = labels if len(labels) > 1 else _class_names(features, labels[0]) if labels else []
        for batch in table.iter_batches(_BATCH_ROWS, columns=[image, *labels], use_threads=False):
            for row in batch.to_pylist():
                values = ["" if row[column] is None else row[column] for column in labels] or [None]
                name = str(len(index.names))
                index.add(
                    name, copy.add(_bytes_in(row[image], name)), values if len(values) > 1 else values[0]
                )
        return index

    def _copy_fields(self, table: Any, copy: FlatCopy) -> ShardIndex:
        schema, index = table.schema_arrow, ShardIndex(copied=True)
        columns, first = {}, self.first_image
        for key, field in self.fields.items():
            columns[key] = [schema.names[place] for place in find_labels(field.origin, schema.names, [])]
            if field.is_binary and not holds_bytes(schema.field(columns[key][0]).type):
                raise RowError(
                    f"its column {columns[key][0]!r} holds no files, which `as: {field.kind}` needs."
                )
            if field.is_label:
                index.field_classes[key] = _class_names(_features(schema), columns[key][0])
        wanted = sorted({column for names in columns.values() for column in names})
        for batch in table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
            for row in batch.to_pylist():
                name = str(len(index.names))
                for key, field in self.fields.items():
                    values = [row[column] for column in columns[key]]
                    if key == first:
                        index.add(name, copy.add(_bytes_in(values[0], name)), None)
                    elif not field.is_binary:
                        index.cells.setdefault(key, []).append(cell_of(field, values, typed=False))
                    elif values[0] is None:
                        raise ValueError(f"has no {columns[key][0]!r} in row {name}.")
                    else:
                        index.places.setdefault(key, []).append(copy.add(_bytes_in(values[0], name)))
        return index

    def _image_column(self, schema: Any) -> str:
        columns: list[str] = [column.name for column in schema if holds_bytes(column.type)]
        found = find_column(self.image_column, ("image", "img"), columns)
        if found is None and (self.image_column or len(columns) != 1):
            raise RowError(
                f"it has no column {self.image_column or 'image'!r} that holds image files. "
                + (f"Set `image_column:`. {suggest(self.image_column or 'image', columns)}" if columns else
                   f"Its columns are: {', '.join(schema.names):.300}.")
            )  # fmt: skip
        return columns[found or 0]

    def _label_columns(self, schema: Any, features: dict[str, Any]) -> list[str]:
        if not self.labels:
            return []
        columns: list[str] = schema.names
        marked = [name for name in columns if _class_names(features, name)]
        if not self.label_column and len(marked) == 1 and find_column(None, LABEL_COLUMNS, columns) is None:
            return marked
        others = [column.name for column in schema if not holds_bytes(column.type)]
        return [columns[column] for column in find_labels(self.label_column, columns, others)]


def _bytes_in(cell: Any, row: str) -> bytes:
    if isinstance(cell, dict):
        if cell["bytes"] is None and cell.get("path"):
            raise ValueError(f"holds only the path of its image in row {row}. List such files in a manifest.")
        cell = cell["bytes"]
    if len(cell or b"") > MAX_FILE_BYTES:
        raise ValueError(f"holds an image of over {MAX_FILE_BYTES >> 20:,} MiB in row {row}.")
    return cell or b""


def holds_bytes(kind: Any) -> bool:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return any(part.name == "bytes" for part in kind)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _features(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _class_names(features: dict[str, Any], column: str) -> list[str]:
    feature = features.get(column)
    if isinstance(feature, list | dict):  # A list of labels, as each version of the library writes it.
        feature = feature.get("feature", feature) if isinstance(feature, dict) else next(iter(feature), None)
    return [str(name) for name in feature.get("names") or ()] if isinstance(feature, dict) else []
