"""The kinds of value that a config holds, and how a wrong one is reported."""

import os
import typing
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from loader_protocol.text import suggest
from loader_server.errors import ServerError


class Section(BaseModel):
    """A mapping in the config. A key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


S = TypeVar("S", bound=Section)
T = TypeVar("T")


def locate(text: str, base: str | Path) -> str:
    """A path as typed, made absolute. A URL stays as it is."""
    text = text.removeprefix("file://")
    if "://" in text:
        return text.rstrip("/")
    return os.path.normpath(Path(base) / os.path.expanduser(text.replace("\\", "/")))


def _locate(text: str, info: ValidationInfo) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError(f"should be a path, not {text!r:.80}.")
    return locate(text, info.context["base"] if info.context else Path.cwd())


Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    AfterValidator(_locate),
]
"""A path, which starts at the config file's folder, or a URL."""

OneOrMore = Annotated[
    list[T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]
"""A list, for which a single value may stand."""


def expecting(expected: str) -> WrapValidator:
    """One message for a value that may have several forms, in place of one for each form."""

    def check(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}, not {value!r:.80}.") from None

    return WrapValidator(check)


def parse(kind: type[S], data: object, where: str, base: Path, **context: object) -> S:
    """Check `data`, which stands at `where` in the config, and raise one message for what is wrong.

    `kind` is a section, or a union of sections that is discriminated by the key `type`.
    """
    try:
        return TypeAdapter(kind).validate_python(data, context={"base": base, **context})
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, which is the less helpful half.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise ServerError(_explain(kind, first, where)) from None


def by_type(union: Any) -> dict[str, type[Section]]:
    """The sections of a discriminated union, by their `type`."""
    members = typing.get_args(typing.get_args(union)[0])
    return {typing.get_args(member.model_fields["type"].annotation)[0]: member for member in members}


def _explain(kind: Any, details: ErrorDetails, where: str) -> str:
    keys = details["loc"]
    if details["type"] in ("union_tag_not_found", "union_tag_invalid"):
        name = details["input"].get("type")
        problem = "the key 'type' is missing." if name is None else f"unknown type {name!r}."
        return f"{where}: {problem} {suggest(name or '', by_type(kind))}"
    if typing.get_origin(kind) is Annotated:  # The place of a union's error starts with the type.
        kind, keys = by_type(kind)[str(keys[0])], keys[1:]
    path, holder, annotation = [where] if where else [], kind, kind
    for part in keys:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            holder, field = annotation, annotation.model_fields.get(str(part))
            annotation = field.annotation if field else None
        elif typing.get_origin(annotation) in (dict, list):
            annotation = typing.get_args(annotation)[-1]
        else:  # What follows names the members of a union, not keys.
            break
        path.append(str(part))
    *parents, key = path or ["the config"]
    inside = f"{'.'.join(parents)}: " if parents else ""
    if details["type"] == "extra_forbidden":
        return f"{inside}unknown key {key!r}. {suggest(key, holder.model_fields)}"
    if details["type"] == "missing" and isinstance(details["input"], dict):
        return f"{inside}the key {key!r} is missing."
    place = ".".join([*parents, key])
    if details["type"] == "value_error":
        return f"{place}: {details['ctx']['error']}"
    problem = (
        "Input should be a mapping of keys to values" if details["type"] == "model_type" else details["msg"]
    )
    return f"{place}: {problem.removeprefix('Input ')}, not {details['input']!r:.80}."
