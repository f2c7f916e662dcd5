"""Works out which sources would read a folder."""

import contextlib
import glob
import itertools
import os
from pathlib import Path
from typing import Any

from loader_server.cli.init.annotated import find_coco, find_segmentation
from loader_server.cli.init.tree import Sources, by_split, files, images, split_folders, subfolders, unwrapped
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.sources.shards.parquet import ParquetSpec
from loader_server.sources.shards.source import ShardedSpec
from loader_server.sources.shards.tar import TarSpec

SHARDED: dict[str, type[ShardedSpec]] = {"tar": TarSpec, "parquet": ParquetSpec}
_MOST_FOLDERS = 8
"""A manifest's paths are looked for in this many subfolders."""


def survey(folder: Path) -> Sources:
    if not any(images(folder)):
        sources = _find_shards(folder)
    else:
        places = dict.fromkeys([folder, unwrapped(folder)])
        finders = (find_coco, find_segmentation, _find_classes, _find_manifests)
        found = (find(place) for find in finders for place in places)
        sources = next(filter(None, found), {}) or _find_shards(folder) or _image_folders(folder)
    if not sources:
        raise ServerError(
            f"Found no images, tar shards or parquet files in {folder}. For data of another kind, see the "
            "python source in docs/sources.md."
        )
    return sources


def _image_folders(folder: Path) -> Sources:
    splits = split_folders(unwrapped(folder))
    return {
        name: {"type": "image_folder", "root": root} for name, root in splits.items() if any(images(root))
    }


def _find_classes(folder: Path) -> Sources:
    sources = _image_folders(folder)
    first = next(iter(sources.values()), None)
    classes = (each for each in subfolders(first["root"]) if any(images(each))) if first else ()
    return sources if len(list(itertools.islice(classes, 2))) == 2 else {}


def _find_manifests(folder: Path) -> Sources:
    """Each table is tried, since only reading one shows whether it lists these images."""
    sources: Sources = {}
    roots = [folder, *subfolders(folder)[:_MOST_FOLDERS]]
    for name, tables in by_split(files(folder, (".csv", ".tsv", ".jsonl")), folder).items():
        for path, root, bare in itertools.product(tables, roots, (False, True)):
            source: dict[str, Any] = {"type": "manifest", "path": path}
            source |= {} if root == folder else {"root": root}
            source |= {"suffix": next((image.suffix for image in images(root)), "")} if bare else {}
            with contextlib.suppress(ServerError):
                DatasetRegistry(read_config({"datasets": {name: {"source": source}}})).source(name)
                sources[name] = source
                break
    return sources


def _find_shards(folder: Path) -> Sources:
    for kind, spec in SHARDED.items():
        shards = [path for place in (folder, *subfolders(folder)) for path in files(place, spec.suffixes)]
        # One archive beside loose images is what they were unpacked from.
        if len(shards) > 1 or (shards and not any(images(folder))):
            groups, key = by_split(shards, folder).items(), spec.paths_key
            return {name: {"type": kind, key: _shortest(group, spec.suffixes)} for name, group in groups}
    return {}


def _shortest(shards: list[Path], suffixes: tuple[str, ...]) -> Path | list[Path]:
    """A folder or a wildcard for exactly these files, or else their list."""
    first = shards[0]
    if shards == files(first.parent, suffixes):
        return first.parent
    start = os.path.commonprefix([path.name for path in shards]).rstrip("0123456789")  # noqa: RUF071
    pattern = f"{glob.escape(start)}*{first.suffix}"
    return first.parent / pattern if sorted(first.parent.glob(pattern)) == shards else shards
