"""A dataset's `params`: numbers in its transforms that each trainer may set for itself."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from loader_protocol.messages import MAX_PARAMS, Params, ParamValue
from loader_protocol.text import suggest
from loader_server.config.fields import Section, expecting
from loader_server.errors import ServerError

_BOUND = 4096
"""Unless the config says otherwise. A slip such as size=22400 would take the memory of every trainer's workers."""
_LONGEST_LIST = 16


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("is no number")
    return value


_Number = Annotated[Annotated[int, Field(ge=-(2**63), lt=2**63)] | float, BeforeValidator(_not_bool)]
_Value = Annotated[
    _Number | Annotated[list[_Number], Field(min_length=1, max_length=_LONGEST_LIST)],
    expecting(f"a number, or a list of 1 to {_LONGEST_LIST} numbers"),
]


class Param(Section):
    default: _Value
    min: float = -_BOUND
    max: float = _BOUND

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.allows(self.default):
            raise ValueError(
                f"{self.default} is not from {self.min:g} to {self.max:g}. For another range, write "
                "{default: ..., min: ..., max: ...}."
            )
        return self

    def allows(self, value: ParamValue) -> bool:
        numbers = value if isinstance(value, list) else [value]
        return 0 < len(numbers) <= _LONGEST_LIST and all(self.min <= each <= self.max for each in numbers)


def _from_lone_value(value: object) -> object:
    return value if isinstance(value, Mapping | Param) else {"default": value}


_Name = Annotated[str, Field(pattern=r"^[A-Za-z_]\w{0,39}$")]
Declared = Annotated[
    dict[_Name, Annotated[Param, BeforeValidator(_from_lone_value, json_schema_input_type=Param | float)]],
    BeforeValidator(lambda keys: {} if keys is None else keys),
    Field(max_length=MAX_PARAMS),
]


def defaults(declared: Mapping[str, Param]) -> Params:
    return {name: param.default for name, param in declared.items()}


def read_params(given: Params, declared: Mapping[str, Param]) -> str:
    """A trainer's values as text that is equal for equal values, and empty for the defaults."""
    changed = {}
    for name, value in given.items():
        if (param := declared.get(name)) is None:
            raise ServerError(f"the config declares no parameter {name!r:.50}. {suggest(name, declared)}")
        if not param.allows(value):
            raise ServerError(
                f"{name} takes a number from {param.min:g} to {param.max:g}, or a list of up to {_LONGEST_LIST}, "
                f"not {value!r:.80}. `{name}: {{default: ..., min: ..., max: ...}}` in the config sets the range."
            )
        if repr(value) != repr(param.default):  # To a user's transform, 1 and 1.0 may differ.
            changed[name] = value
    return json.dumps(changed, sort_keys=True) if changed else ""


def substituted(value: Any, look_up: Callable[[str], ParamValue], in_kwargs: bool) -> Any:
    """`value` with each `{param: NAME}` replaced. Unless `in_kwargs`, a user's `kwargs` are left as they are."""
    if isinstance(value, list):
        return [substituted(item, look_up, in_kwargs) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"param"}:
        return look_up(str(value["param"]))
    return {
        key: substituted(item, look_up, in_kwargs) if in_kwargs or key != "kwargs" else item
        for key, item in value.items()
    }
