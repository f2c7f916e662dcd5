"""`loader-server schema`: pydantic writes it from the config's models. It never refuses what they accept."""

import json
from typing import Annotated, Any, Literal

import click
from pydantic import ConfigDict, Field, GetPydanticSchema, WithJsonSchema, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import definition_reference_schema, list_schema

from loader_server.config.model import DatasetConfig, Settings
from loader_server.sources.table import AnySource
from loader_server.transforms.external import UserTransform
from loader_server.transforms.table import TRANSFORMS

_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}
_PARAM = {"type": "object", "required": ["param"], "maxProperties": 1}
_FirstArgument = Annotated[Any, WithJsonSchema({"anyOf": [{"not": {"type": "object"}}, _PARAM]})]
_arguments: Any = {
    name: (kind | _FirstArgument, Field(default_factory=dict)) for name, kind in TRANSFORMS.items()
}
_one_key = ConfigDict(json_schema_extra={"minProperties": 1, "maxProperties": 1})
_Transform: Any = Annotated[
    # Any name is allowed, since it may be torchvision's. Editors offer those that are listed.
    Literal[*TRANSFORMS]
    | str
    | create_model("NamedTransform", __config__=_one_key, **_arguments)
    | UserTransform,
    GetPydanticSchema(lambda kind, handler: {**handler(kind), "ref": "Transform"}),
]


class Dataset(DatasetConfig):
    source: AnySource
    transforms: list[_Transform] | None = []  # type: ignore[assignment]


class ConfigFile(Settings, title="loader-server config"):
    datasets: dict[str, Dataset] = Field(min_length=1)  # type: ignore[assignment]


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Such a validator takes looser spellings than its type says: `224` for `[224, 224]`."""
        strict = super().function_before_schema(schema)
        if strict.get("type") == "string" and "enum" not in strict:
            return strict
        is_mapping = strict.get("type") == "object" or "$ref" in strict
        return {
            "anyOf": [
                strict,
                {"type": "null" if is_mapping else ["array", "string", "number", "null", "object"]},
            ]
        }

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        """The only such validator that asks for a list is that of nested transforms."""
        if super().function_plain_schema(schema).get("type") == "array":
            return self.generate_inner(list_schema(definition_reference_schema("Transform")))
        return {}

    def model_field_schema(self, schema: Any) -> JsonSchemaValue:
        """A ${VARIABLE} may stand for any value that is not text already."""
        field = super().model_field_schema(schema)
        if field.get("type") == "string" and "enum" not in field:
            return field
        default = {"default": field.pop("default")} if "default" in field else {}
        return self.get_flattened_anyof([field, _VARIABLE]) | default


def _allow_params(definitions: JsonSchemaValue) -> None:
    """A {param: NAME} may stand for any argument of a transform, or for an item of one."""
    definitions["ParamReference"] = {"anyOf": [_PARAM, {"type": "array", "contains": _PARAM}]}
    for name in TRANSFORMS:
        for field in definitions[name].get("properties", {}).values():
            field.get("anyOf", []).append({"$ref": "#/$defs/ParamReference"})


@click.command("schema")
def command() -> None:
    """Print the config's JSON Schema, for editors.

    \b
    Save it, and name it in the config's first line:
      loader-server schema > data.schema.json
      # yaml-language-server: $schema=data.schema.json
    """
    schema = ConfigFile.model_json_schema(schema_generator=_Generator)
    _allow_params(schema["$defs"])
    click.echo(json.dumps({"$schema": _Generator.schema_dialect, **schema}, indent=1))
