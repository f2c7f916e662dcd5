"""Every source, by the `type` that names it."""

from pathlib import Path
from typing import Any

from loader_protocol.text import suggest
from loader_server.config.fields import parse
from loader_server.errors import ServerError
from loader_server.sources.base import SourceSpec
from loader_server.sources.coco.source import CocoSpec
from loader_server.sources.image_folder import ImageFolderSpec
from loader_server.sources.manifest import ManifestSpec
from loader_server.sources.python import PythonSpec
from loader_server.sources.segmentation.source import SegmentationSpec
from loader_server.sources.shards.parquet import ParquetSpec
from loader_server.sources.shards.tar import TarSpec

SOURCES: dict[str, type[SourceSpec]] = {
    "image_folder": ImageFolderSpec,
    "manifest": ManifestSpec,
    "tar": TarSpec,
    "parquet": ParquetSpec,
    "python": PythonSpec,
    "segmentation": SegmentationSpec,
    "coco": CocoSpec,
}


def parse_source(section: dict[str, Any], where: str, base: Path) -> SourceSpec:
    kind = section.get("type")
    if not isinstance(kind, str) or kind not in SOURCES:
        problem = "the key 'type' is missing." if kind is None else f"unknown type {kind!r}."
        raise ServerError(f"{where}: {problem} {suggest(kind or '', SOURCES)}")
    return parse(SOURCES[kind], section, where, base)
