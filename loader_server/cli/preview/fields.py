"""Samples from a source with `fields`, whose config says what each value is."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from loader_server.cli.preview.parts import Parts, find_parts
from loader_server.cli.preview.sheet import caption, class_name
from loader_server.config.model import Config
from loader_server.sources.fields.spec import FieldSpec, FieldsSpec
from loader_server.sources.table import parse_source
from loader_server.transforms.transform import Conversion

_MOST_CHARACTERS = 400
_LONG = ("text", "json")
"""These come last, so that they do not push the others off the card."""


def without_factories(config: Config, name: str) -> tuple[Config, Mapping[str, FieldSpec]]:
    """A config that serves this dataset's captions and not their tokens, and the dataset's fields."""
    datasets = dict(config.settings.datasets)
    source = datasets[name].source
    if not isinstance(fields := source.get("fields"), dict):
        return config, {}
    plain = {
        key: {k: v for k, v in field.items() if k not in ("factory", "kwargs")}
        if isinstance(field, dict)
        else field
        for key, field in fields.items()
    }
    datasets[name] = datasets[name].model_copy(update={"source": source | {"fields": plain}})
    spec = parse_source(datasets[name].source, f"datasets.{name}.source", config.base)
    assert isinstance(spec, FieldsSpec)  # Any other has refused the key.
    settings = config.settings.model_copy(update={"datasets": datasets})
    return dataclasses.replace(config, settings=settings), spec.fields


def parts_and_label(
    sample: Mapping[str, Any],
    fields: Mapping[str, FieldSpec],
    applied: list[Conversion],
    classes: Sequence[str],
) -> tuple[Parts, str]:
    images, masks = (
        [sample[name] for name in fields if fields[name].kind == kind] for kind in ("image", "mask")
    )
    parts = find_parts([*images, *masks[:1]], applied * len(images))
    named = next((name for name, field in fields.items() if field.is_label), None)
    texts = [
        _text(name, field, sample[name], classes if name == named else ())
        for name, field in sorted(fields.items(), key=lambda item: item[1].kind in _LONG)
        if field.kind not in ("image", "mask")
    ]
    label = " | ".join([text[:_MOST_CHARACTERS] for text in texts] + [caption(parts, ())] * bool(masks))
    return parts, " ".join(label.split())


def _text(name: str, field: FieldSpec, value: Any, classes: Sequence[str]) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    match field.kind:
        case "text":
            return str(value)
        case "class":
            shown = class_name(value, classes)
        case "multi_hot":
            shown = (
                ", ".join(class_name(label, classes) for label, mark in enumerate(value) if mark) or "none"
            )
        case "float":
            shown = " ".join(f"{number:g}" for number in (value if isinstance(value, list) else [value]))
        case "bytes":
            shown = f"{len(value):,} bytes"
        case _:
            shown = json.dumps(value, ensure_ascii=False)
    return f"{name}: {shown}"
