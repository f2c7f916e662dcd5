"""Every source, by the `type` that names it."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator

from loader_server.config.fields import parse
from loader_server.sources.base import SourceSpec
from loader_server.sources.coco.source import CocoSpec
from loader_server.sources.image_folder import ImageFolderSpec
from loader_server.sources.manifest import ManifestSpec
from loader_server.sources.python import PythonSpec
from loader_server.sources.segmentation.source import SegmentationSpec
from loader_server.sources.shards.parquet import ParquetSpec
from loader_server.sources.shards.tar import TarSpec
from loader_server.sources.yolo.source import YoloSpec

AnySource: Any = Annotated[
    ImageFolderSpec
    | ManifestSpec
    | TarSpec
    | ParquetSpec
    | PythonSpec
    | SegmentationSpec
    | CocoSpec
    | YoloSpec,
    Discriminator("type"),
]


def parse_source(section: dict[str, Any], where: str, base: Path) -> SourceSpec:
    spec: SourceSpec = parse(AnySource, section, where, base)
    return spec
