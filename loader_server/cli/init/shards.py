"""Finds tar shards and parquet files, and lists the archives that hold folders of images."""

import glob
import itertools
import os
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from loader_server.cli.init.columns import HAS_PLACES, Fields, fields_of, label_keys, marks_places
from loader_server.cli.init.folders import field_in_files
from loader_server.cli.init.inventory import (
    Dataset,
    Inventory,
    base_name,
    extension,
    grouped,
    parent,
    split_of,
    stem,
)
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.shards.parquet import ParquetSpec, holds_bytes
from loader_server.sources.shards.tar import TarSpec
from loader_server.sources.storage.listing import is_image
from loader_server.sources.storage.selection import is_junk

_PEEK = 200
_CLASSES_IN_NAMES = "only their names or their folders tell the classes: unpack each archive into a folder"
_DAMAGE = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def open_archives(inventory: Inventory) -> None:
    """The members of an archive join the inventory as if it were a folder."""
    archives = inventory.ending_in(".zip", *TarSpec.suffixes)
    for group in grouped(archives, lambda file: re.sub(r"\d+", "", file)).values():
        try:
            first = list(_members(inventory.top / group[0], _PEEK))
            images = list(filter(is_image, first))
            if (images and all(stem(image) in inventory.by_stem for image in images)) or (
                len(group) == 1
                and any(f.startswith(group[0].rpartition(".")[0] + "/") for f in inventory.files)
            ):
                inventory.pass_over("archives that have been unpacked here", group)
            elif group[0].lower().endswith(".zip") or (len(group) == 1 and _holds_folders(first, images)):
                for file in group:
                    members = sorted(f"{file}/{name}" for name in _members(inventory.top / file, None))
                    inventory.use([file])
                    inventory.refuse("", members)
        except _DAMAGE as error:
            inventory.refuse(f"it cannot be read: {error}", group[:1])


def _holds_folders(names: list[str], images: list[str]) -> bool:
    keys = {_key(image) for image in images}
    beside = [name for name in names if _key(name) in keys]
    return len(beside) == len(keys) and any(map(parent, images))


def _key(name: str) -> str:
    return f"{parent(name)}/{base_name(name).partition('.')[0]}"


def _members(path: Path, most: int | None) -> dict[str, str]:
    """With the text of each small file among the first few of a tar."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            found = dict.fromkeys([name for name in archive.namelist() if not name.endswith("/")][:most], "")
    else:
        with tarfile.open(path) as tar:
            found = {}
            for member in itertools.islice((each for each in tar if not each.isdir()), most):
                is_text = most and member.isreg() and not is_image(member.name)
                file = tar.extractfile(member) if is_text else None
                found[member.name] = file.read(1 << 20).decode("utf-8-sig", "replace") if file else ""
    found = {os.path.normpath(name).lstrip("/"): text for name, text in found.items()}
    return {name: text for name, text in found.items() if not any(map(is_junk, name.split("/")))}


def find_shards(inventory: Inventory) -> None:
    tars = inventory.ending_in(*TarSpec.suffixes)
    starts = {file.rpartition(".")[0] for file in tars}
    records = [
        f
        for f in inventory.ending_in(".parquet", ".json", ".idx")
        if f.rpartition(".")[0].removesuffix("_stats") in starts
    ]
    inventory.pass_over("the download's records", records)
    for kind, spec, keys_of in (("tar", TarSpec, _tar_keys), ("parquet", ParquetSpec, _parquet_keys)):
        files = inventory.ending_in(*spec.suffixes)
        for name, split in grouped(files, lambda file: split_of(file) or "train").items():
            # Shards whose names differ in more than numbers may hold different members.
            series = grouped(split, lambda file: re.sub(r"-[0-9a-f]{16}|\d+", "", file)).values()
            by_keys: dict[str, tuple[dict[str, Any], list[str]]] = {}
            for group in series:
                try:
                    keys = run_in_subprocess(lambda: keys_of(inventory.top / group[0]))  # noqa: B023
                    by_keys.setdefault(repr(keys), (keys, []))[1].extend(group)
                except ServerError as error:
                    inventory.refuse(str(error), group)
            for keys, group in by_keys.values():
                if keys.get("labels") is False and len({re.sub(r"\d+", "", base_name(f)) for f in group}) > 1:
                    inventory.refuse(_CLASSES_IN_NAMES, group)
                    continue
                paths = _shortest([inventory.top / file for file in sorted(group)])
                inventory.add(
                    name,
                    Dataset({"type": kind, spec.paths_key: paths} | keys, shard=inventory.top / group[0]),
                    group,
                )


def _tar_keys(path: Path) -> dict[str, Any]:
    try:
        members = _members(path, _PEEK)
    except _DAMAGE as error:
        raise ServerError(f"it cannot be read: {error}") from None
    samples = list(grouped(members, _key).values())
    if len(members) == _PEEK and len(samples) > 1:
        samples.pop()  # It may be cut short.
    samples = [sample for sample in samples if any(map(is_image, sample))]
    if not samples:
        raise ServerError("it holds no images")
    names = [name for sample in samples for name in sample]
    has_dots = any(len(grouped(sample, extension)) * 3 < len(sample) for sample in samples)
    by_ending = grouped(
        names, lambda name: (extension(name)[1:] if has_dots else base_name(name).partition(".")[2]).lower()
    )
    images = [ending for ending in by_ending if is_image(f".{ending}")]
    if sum(len(by_ending[ending]) for ending in images) == len(samples) or has_dots:
        images = ["image"]
        by_ending = grouped((n for n in names if not is_image(n)), lambda name: extension(name)[1:].lower())
    fields: Fields = {}
    for ending, files in by_ending.items():
        if ending in images:
            is_mask = re.search("mask|seg|label|gt", ending)
            fields[ending] = {"from": ending, "as": "mask" if is_mask else "image"}
        elif "\0" in members[files[0]] or "\ufffd" in members[files[0]]:
            fields[ending] = {"from": ending, "as": "bytes"}
        elif field := field_in_files(ending, [members[file] for file in files]):
            name = {"text": "text", "class": "label"}.get(field["as"], ending)
            fields[ending if name in fields else name] = field | (
                {"default": ""} if len(files) < len(samples) and field["as"] != "class" else {}
            )
        else:
            raise ServerError(f"its {ending} members hold {HAS_PLACES}")
    first = min(images, key=lambda ending: (fields.get(ending, {}).get("as") == "mask", len(ending)))
    fields.pop(first, None)
    is_class = all(base_name(name).startswith(f"{path.stem}_") for name in names) and not split_of(path.stem)
    if not fields and (is_class or len(set(map(parent, names))) > 1):
        raise ServerError(_CLASSES_IN_NAMES)
    keys = label_keys(fields, {"from": first, "as": "image"}, "image", "label")
    return {key: value for key, value in keys.items() if (key, value) != ("image", "image")}


def _parquet_keys(path: Path) -> dict[str, Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ServerError("reading parquet needs pyarrow: pip install 'loader-server[parquet]'") from None
    try:
        table = pyarrow.parquet.ParquetFile(path)
        images = [column.name for column in table.schema_arrow if holds_bytes(column.type)]
        others = [name for name in table.schema_arrow.names if name not in images]
        columns = next(table.iter_batches(1000, columns=others)).to_pydict() if others else {}
    except (pyarrow.ArrowException, OSError, StopIteration) as error:
        raise ServerError(f"it cannot be read: {error}") from None
    if not images:
        raise ServerError("it holds no images")
    if any(marks_places(name, values[0]) for name, values in columns.items()):
        raise ServerError(HAS_PLACES)
    first, *more = sorted(images, key=lambda name: name not in ("image", "img"))
    fields = fields_of(columns)
    fields |= {
        name: {"from": name, "as": "mask" if re.search("mask|seg|label|annot", name) else "image"}
        for name in more
    }
    return label_keys(fields, {"from": first, "as": "image"}, "image_column", "label_column")


def _shortest(shards: list[Path]) -> Path | list[Path]:
    """A wildcard for exactly these files, or else their list."""
    first = shards[0]
    start = os.path.commonprefix([path.name for path in shards]).rstrip("0123456789")  # noqa: RUF071
    pattern = f"{glob.escape(start)}*{first.suffix}"
    return first.parent / pattern if sorted(first.parent.glob(pattern)) == shards else shards
