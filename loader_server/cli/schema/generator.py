"""The config's JSON Schema, put together from the models that check it. It never refuses what they accept."""

import typing
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from loader_server.config.model import Settings
from loader_server.sources.table import SOURCES
from loader_server.transforms import nesting
from loader_server.transforms.external import UserTransform
from loader_server.transforms.table import TRANSFORMS

Schema = dict[str, Any]

_NULL: Schema = {"type": "null"}
_STEPS_MARK: Schema = {"type": "array", "title": "steps"}


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        """Such a validator takes looser spellings than its type says: `224` for `[224, 224]`."""
        strict = super().function_before_schema(schema)
        if strict.get("type") == "string" and "enum" not in strict:
            return strict
        if strict.get("type") == "object" or "$ref" in strict:
            return {"anyOf": [strict, _NULL]}
        return {"anyOf": [strict, {"type": ["array", "string", "number", "null", "object"]}]}

    def function_plain_schema(self, schema: Any) -> Schema:
        nests = schema["function"]["function"] is typing.get_args(nesting.Steps)[1].func
        return dict(_STEPS_MARK) if nests else {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> Schema:
    models: list[type[BaseModel]] = [Settings, UserTransform, *SOURCES.values(), *TRANSFORMS.values()]
    _, top = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    parts: dict[str, Schema] = _with_nested_steps(top["$defs"])
    for part in parts.values():
        part.pop("title", None)
        part["properties"] = {key: _or_variable(value) for key, value in part.get("properties", {}).items()}
    for name, spec in SOURCES.items():
        parts[spec.__name__]["properties"]["type"] = {"const": name}
    parts["DatasetConfig"]["properties"] |= {
        "source": {"anyOf": [_ref(spec.__name__) for spec in SOURCES.values()]},
        "transforms": {"type": ["array", "null"], "items": _ref("Step")},
    }
    parts["Step"] = _step()
    parts["Variable"] = {"type": "string", "pattern": r"\$\{\w+\}"}
    root = parts.pop("Settings")
    return {"$schema": _Generator.schema_dialect, "title": "loader-server config", **root, "$defs": parts}


def _step() -> Schema:
    """Names that are not built in are allowed, since they may be torchvision's."""
    shorthand = {"not": {"type": "object"}}
    arguments = {name: {"anyOf": [_ref(name), shorthand]} for name in TRANSFORMS}
    named = {"type": "object", "minProperties": 1, "maxProperties": 1, "properties": arguments}
    return {"anyOf": [{"enum": list(TRANSFORMS)}, {"type": "string"}, named, _ref(UserTransform.__name__)]}


def _with_nested_steps(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_nested_steps(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.items() >= _STEPS_MARK.items():
        return {"type": "array", "items": _ref("Step")}
    return {key: _with_nested_steps(item) for key, item in value.items()}


def _or_variable(schema: Schema) -> Schema:
    notes: Schema = {key: schema.pop(key) for key in ("default", "description") if key in schema}
    choices = schema["anyOf"] if list(schema) == ["anyOf"] else [schema]
    if {"type": "string"} in choices or {} in choices:
        return {**schema, **notes}
    return {"anyOf": [*choices, _ref("Variable")], **notes}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
