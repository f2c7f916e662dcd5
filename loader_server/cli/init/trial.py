"""Opens a drafted config as a server would, and describes what it gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loader_server.cli.init.inventory import Inventory
from loader_server.config.model import DatasetConfig
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.pipeline.flatten import Flat, Stacked, TreeSpec
from loader_server.pipeline.keys import Keys
from loader_server.pipeline.registry import DatasetRegistry
from loader_server.pipeline.results import Failure
from loader_server.pipeline.survey import Survey, spread
from loader_server.sample.field import Planes

_LOOKS = 16


class Outcome(NamedTuple):
    options: dict[str, Any]
    """The `range` and `background` that the images need."""
    lines: list[str]


def try_out(inventory: Inventory, path: Path) -> Outcome:
    config = read_config(path)
    registry, survey, lines = DatasetRegistry(config), Survey(DatasetConfig(source={})), []
    for name, dataset in inventory.datasets.items():
        source = registry.source(name)
        if dataset.images and source.size != len(dataset.images):
            raise ServerError(
                f"The dataset {name} should have {len(dataset.images):,} images, such as {dataset.images[0]}, but "
                f"its {dataset.source['type']} source would serve {source.size:,}."
            )
        survey.look_at(source, spread(source.size, _LOOKS))
        line = f"  {name}: {dataset.source['type']}, {source.size:,} samples"
        line += " in the first shard" if dataset.shard else ""
        line += f", {len(source.classes):,} classes" if source.classes else ""
        lines.append(line + ", no labels" * (dataset.source.get("labels") is False))
    options = survey.keys()
    for name, section in config.settings.datasets.items():
        config.settings.datasets[name] = section.model_copy(update=options)
    for name in inventory.datasets:
        pipeline = registry.dataset(name)
        indices = np.arange(min(pipeline.source.size, 4))
        samples = pipeline.compute(Keys(0, 0, indices, indices), cached=False).samples
        assert not isinstance(samples, Stacked)  # That takes a memory cache.
        results = list(samples)
        index, sample = next(
            ((n, each) for n, each in enumerate(results) if isinstance(each, Flat)), (0, results[0])
        )
        if isinstance(sample, Failure):
            raise ServerError(sample.message)
        if len(lines) == len(inventory.datasets):
            lines += ["", f"A sample of {name}, from {pipeline.source.name(index)}:"]
            lines.append(f"  {_describe(sample.tree_spec, iter(sample.arrays), iter(sample.values))}")
    return Outcome(options, lines)


def _describe(tree_spec: TreeSpec, arrays: Iterator[Any], values: Iterator[Any]) -> str:
    kind, children, *rest = tree_spec
    if kind == "value":
        return f"{next(values)!r:.100}"
    if kind in ("tensor", "ndarray", "number"):
        array, (_, _, dtype, shape, *finish) = next(arrays), rest
        if kind == "number":
            return str(array)
        dtype = finish[0].dtype if finish and finish[0] else dtype
        is_short = not isinstance(array, Planes) and array.size <= 12
        return f"{dtype} {list(shape)}" + (
            f" = {array.astype(float).round(2).tolist()}".replace(".0,", ",").replace(".0]", "]")
            if is_short
            else ""
        )
    parts = [_describe(child, arrays, values) for child in children]
    if kind == "dict":
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(rest[0], parts, strict=True)) + "}"
    return parts[0] if kind == "each" else f"({', '.join(parts)})"
