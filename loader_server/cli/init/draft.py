"""The text of a first config."""

import contextlib
import io
import itertools
from pathlib import Path
from typing import Any

from PIL import Image
from ruamel.yaml import YAML

from loader_server.cli.init.tree import Sources, images
from loader_server.decode.whole import decoding
from loader_server.errors import BadSample

_HEAD = """\
# Serve it:    loader-server --config {file}
# Look at it:  loader-server preview --config {file}
# Paths start at this file. Transforms have the names and arguments of torchvision.transforms.v2.

# workers: auto            # worker processes: one for each core
# cache:
#   memory: auto           # decoded pixels kept in memory: auto, 0, or a size such as 8GB
#   dir: /scratch/cache    # for data larger than memory; `loader-server prepare` fills it

datasets:
"""
_GIVES = {
    "segmentation": "batches of (images, masks)",
    "coco": "a list of images and a list of targets, as torchvision's detection models take",
}
_FLIP = "RandomHorizontalFlip"
_TO_FLOAT = "ToDtype: {dtype: float32, scale: true}"
_NORMALIZE = "Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}  # ImageNet's"
_SMALL = 96
"""Images of one size up to this, as CIFAR's are, keep their size."""


def draft(sources: Sources, path: Path) -> str:
    lines = []
    small = _small_size(next(iter(sources.values())))
    for name, source in sources.items():
        gives = f"  # {_GIVES[source['type']]}" if source["type"] in _GIVES else ""
        transforms = _transforms(source["type"], name == "train", small)
        lines += [f"  {name}:{gives}", f"    source: {_flow(source, path.parent)}"]
        lines += ["    transforms:", *(f"      - {transform}" for transform in transforms)]
    return _HEAD.format(file=path.name if path.name.isprintable() else "FILE") + "\n".join(lines) + "\n"


def _transforms(kind: str, training: bool, small: list[int] | None) -> list[str]:
    if kind == "coco":
        return [_FLIP, _TO_FLOAT] if training else [_TO_FLOAT]
    if kind == "segmentation":
        train, val = ["RandomResizedCrop: {size: 256, scale: [0.5, 1.0]}"], ["Resize: {size: [256, 256]}"]
    elif small:
        train, val = [f"RandomCrop: {{size: {small}, padding: 4}}"], [f"Resize: {{size: {small}}}"]
    else:
        train, val = ["RandomResizedCrop: {size: 224}"], ["Resize: {size: 256}", "CenterCrop: {size: 224}"]
    return [*train, _FLIP, _NORMALIZE] if training else [*val, _NORMALIZE]


def _small_size(source: dict[str, Any]) -> list[int] | None:
    sizes = set()
    for path in itertools.islice(images(source["root"]), 50) if "root" in source else ():
        with contextlib.suppress(BadSample), decoding(), Image.open(path) as image:
            sizes.add((image.height, image.width))
    size = sizes.pop() if len(sizes) == 1 else None
    return list(size) if size and max(size) <= _SMALL else None


def _portable(value: Any, base: Path) -> Any:
    """Paths below the config's folder become relative, so that the two can move together."""
    if isinstance(value, list):
        return [_portable(item, base) for item in value]
    if not isinstance(value, Path):
        return value
    text = str(value.relative_to(base) if value.is_relative_to(base) else value)
    return f"./{text}" if text.startswith("~") else text


def _flow(section: dict[str, Any], base: Path) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 1 << 20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({key: _portable(value, base) for key, value in section.items()}, text)
    return text.getvalue().strip()
