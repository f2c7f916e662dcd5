"""The text of a first config."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from loader_server.cli.init.inventory import Inventory, few
from loader_server.cli.init.masks import Looks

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
    "boxes": "a list of images and a list of targets, as torchvision's detection models take",
    "fields": "batches are dicts",
}
_FLIP = "RandomHorizontalFlip"
_TO_FLOAT = "ToDtype: {dtype: float32, scale: true}"
_NORMALIZE = "Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}  # ImageNet's"
_SMALL = 96
"""Images of one size up to this, as CIFAR's are, keep their size."""


def draft(inventory: Inventory, options: dict[str, Any], path: Path, on_trial: bool = False) -> str:
    """`options` are keys for every dataset. A config `on_trial` has only the first of each dataset's shards."""
    lines, small = [], _small_size(inventory)
    for name, dataset in inventory.datasets.items():
        source = dict(dataset.source)
        if on_trial and dataset.shard:
            source["shards" if "shards" in source else "files"] = dataset.shard
        kind = "fields" if "fields" in source else source["type"]
        kind = "boxes" if kind in ("coco", "yolo") else kind
        lines += [f"  {name}:" + (f"  # {_GIVES[kind]}" if kind in _GIVES else ""), "    source:"]
        fields = source.pop("fields", {})
        lines += [f"      {_entry(key, value, path.parent)}" for key, value in source.items()]
        lines += ["      fields:"] if fields else []
        lines += [f"        {_entry(key, value, path.parent)}" for key, value in fields.items()]
        lines += [f"    {_entry(key, value, path.parent)}" for key, value in options.items()]
        kind = "segmentation" if any(field["as"] == "mask" for field in fields.values()) else kind
        kind = "keypoints" if source.get("keypoints") else kind
        transforms = _transforms(kind, name.startswith("train"), small)
        lines += ["    transforms:", *(f"      - {transform}" for transform in transforms)]
    return _HEAD.format(file=path.name if path.name.isprintable() else "FILE") + "\n".join(lines) + "\n"


def _transforms(kind: str, training: bool, small: list[int] | None) -> list[str]:
    if kind in ("boxes", "keypoints"):  # A flip must be told which keypoints are left and right.
        return [_FLIP, _TO_FLOAT] if training and kind == "boxes" else [_TO_FLOAT]
    if kind == "segmentation":
        train, val = ["RandomResizedCrop: {size: 256, scale: [0.5, 1.0]}"], ["Resize: {size: [256, 256]}"]
    elif small:
        train, val = [f"RandomCrop: {{size: {small}, padding: 4}}"], [f"Resize: {{size: {small}}}"]
    else:
        train, val = ["RandomResizedCrop: {size: 224}"], ["Resize: {size: 256}", "CenterCrop: {size: 224}"]
    return [*train, _FLIP, _NORMALIZE] if training else [*val, _NORMALIZE]


def _small_size(inventory: Inventory) -> list[int] | None:
    looks, first = Looks(inventory.top), next(iter(inventory.datasets.values()))
    sizes = set()
    for image in few(first.images, 50):
        sizes.add(size := looks[image].size[::-1])
        if len(sizes) > 1 or not 0 < max(size) <= _SMALL:
            return None
    return list(sizes.pop()) if sizes else None


def _portable(value: Any, base: Path) -> Any:
    """Paths below the config's folder become relative, so that the two can move together."""
    if isinstance(value, list | tuple):
        return [_portable(item, base) for item in value]
    if isinstance(value, dict):
        return {key: _portable(item, base) for key, item in value.items()}
    if isinstance(value, Path):
        text = str(value.relative_to(base) if value.is_relative_to(base) else value)
        value = f"./{text}" if text.startswith("~") else text
    # A name must not be read as an environment variable.
    return re.sub(r"\$\{[^{}]*\}", r"$\g<0>", value) if isinstance(value, str) else value


def _entry(key: str, value: Any, base: Path) -> str:
    """A key and its value, on one line."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 1 << 30
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({key: _portable(value, base)}, text)
    return text.getvalue().strip()[1:-1]
