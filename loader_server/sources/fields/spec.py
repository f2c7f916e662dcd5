"""The `fields:` key of a source: where each value of a sample comes from, and what it becomes."""

import functools
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from loader_server.config.fields import OneOrMore, Section
from loader_server.config.identity import identity
from loader_server.errors import ServerError
from loader_server.sources.fields.factory import Factory
from loader_server.sources.labels.classes import DistinctClasses, LabelledSpec
from loader_server.sources.segmentation.masks import Entries, Label

Kind = Literal["image", "mask", "text", "class", "multi_hot", "int", "float", "json", "bytes"]

_VALUES = ("text", "class", "multi_hot", "int", "float", "json", "bytes")
_ONLY_FOR = {
    "separator": ("multi_hot",),
    "classes": ("class", "multi_hot"),
    "label_map": ("mask",),
    "ignore": ("mask",),
    "default": _VALUES[:-1],
    "factory": _VALUES,
}


class FieldSpec(Section):
    origin: OneOrMore[str] = Field(alias="from", description="A column, or a file's extension.")
    kind: Kind = Field(alias="as")
    template: str | None = Field(None, description='Makes the path of a file, such as "images/{}.jpg".')
    separator: str | None = Field(None, min_length=1, description="What stands between the labels of a cell.")
    classes: DistinctClasses = None
    default: Any = Field(None, description="Stands in for a value that is missing.")
    label_map: Entries | None = None
    ignore: Label = 255
    factory: str | None = None
    kwargs: dict[str, Any] = {}
    _built: Factory | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        for key, kinds in _ONLY_FOR.items():
            if key in self.model_fields_set and self.kind not in kinds:
                raise ValueError(f"`{key}` does not apply to `as: {self.kind}`, only to {', '.join(kinds)}.")
        if len(self.origin) > 1 and (
            self.kind not in ("class", "multi_hot", "int", "float") or self.template
        ):
            raise ValueError("`from` may be a list only for the columns of a class, multi_hot, int or float.")
        if self.template is not None and "{}" not in self.template:
            raise ValueError('`template` needs {} where the name goes, as in "images/{}.jpg".')
        if self.kwargs and not self.factory:
            raise ValueError("`kwargs` needs a `factory`.")
        if self.factory:
            try:
                self._built = Factory(self.factory, self.kwargs, (info.context or {}).get("base", Path.cwd()))
            except ServerError as error:
                raise ValueError(str(error)) from None
        return self

    @property
    def built(self) -> Factory | None:
        return self._built

    @property
    def is_label(self) -> bool:
        return self.kind in ("class", "multi_hot")

    @property
    def is_binary(self) -> bool:
        return self.kind in ("image", "mask", "bytes")

    @functools.cached_property
    def inside(self) -> tuple[str, list[list[str]]]:
        """Where `from` names files: their ending, and the ways to the values inside them."""
        endings, ways = zip(*map(split_ending, self.origin), strict=True)
        if len({ending.lower() for ending in endings}) > 1:
            raise ServerError(f"`from: {self.origin}` should name keys of one JSON file: [json.a, json.b].")
        return endings[0], list(ways)


def split_ending(origin: str) -> tuple[str, list[str]]:
    """`json.meta.kind` is the value at `meta`, then `kind`, in the file that ends in `json`."""
    found = re.fullmatch(r"(.*?json)\.(.+)", origin := origin.lstrip("."), re.IGNORECASE)
    return (found[1], found[2].split(".")) if found else (origin, [])


def _spelt_out(fields: object) -> object:
    if not isinstance(fields, dict):
        return fields
    sections = {name: {"as": field} if isinstance(field, str) else field for name, field in fields.items()}
    return {name: {"from": name} | f if isinstance(f, dict) else f for name, f in sections.items()}


class FieldsSpec(LabelledSpec):
    """A source that takes `fields`."""

    replaced_keys: ClassVar[tuple[str, ...]] = ()
    """They say where the image and the label are, and so mean nothing beside `fields`."""

    fields: Annotated[dict[str, FieldSpec], BeforeValidator(_spelt_out)] = {}

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if "fields" not in self.model_fields_set:
            return self
        if not any(field.kind == "image" for field in self.fields.values()):
            raise ValueError("`fields` needs at least one field with `as: image`.")
        unused = [key for key in self.replaced_keys if getattr(self, key) is not None]
        if unused := unused + ([] if self.labels else ["labels"]):
            raise ValueError(f"`{unused[0]}` does not apply beside `fields`, which lists all that is served.")
        if self.classes is not None and not any(field.is_label for field in self.fields.values()):
            raise ValueError("`classes` needs a field with `as: class` or `as: multi_hot`.")
        return self

    @functools.cached_property
    def identity(self) -> str:
        fields = [(name, field.model_dump()) for name, field in self.fields.items()]
        return identity(dict(self) | {"fields": fields})

    @property
    def runs_user_code(self) -> bool:
        return any(field.factory for field in self.fields.values())

    @property
    def first_image(self) -> str:
        """The field that names a sample."""
        return next(name for name, field in self.fields.items() if field.kind == "image")

    @property
    def first_label(self) -> str | None:
        """The field that gives `classes` and `targets`."""
        return next((name for name, field in self.fields.items() if field.is_label), None)

    def ways(self, name: str) -> list[list[str]]:
        """To this field's values inside its file, if that is JSON."""
        return self.fields[name].inside[1]

    def for_label(self, name: str) -> Self:
        """This source as if that field were its only label. It keeps its identity, and so its role as a split."""
        classes = self.fields[name].classes
        if classes is None and (name == self.first_label or isinstance(self.classes, str)):
            classes = self.classes
        fields = {key: self.fields[key] for key in (self.first_image, name)}
        return self.model_copy(update={"classes": classes, "fields": fields, "identity": self.identity})
