"""From a YAML file or a dict to a `Config`, and whether the file has been edited since."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from loader_protocol.hashing import digest
from loader_server.config.fields import parse
from loader_server.config.identity import identity
from loader_server.config.model import Config, Settings
from loader_server.errors import ServerError
from loader_server.runtime.inputs.records import Inputs, Version, file_version

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

MAX_BYTES = 4 << 20
_MAX_VALUES = 1_000_000
"""YAML's aliases let a small file stand for a huge one."""
_CHARACTERS_PER_VALUE = 100
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")


def read_config(source: ConfigSource, **overrides: object) -> Config:
    """Read a config. `overrides` replace top-level keys, unless they are None."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser().resolve()
    base = path.parent if path else Path.cwd()
    version = file_version(str(path)) if path else ()
    try:
        data = _load(path) if path else source
        if not isinstance(data, Mapping):
            raise ServerError("it should hold keys such as `datasets:`. `loader-server init` writes one.")
        expander = _Expander()
        given = {key: value for key, value in overrides.items() if value is not None}
        settings = parse(Settings, expander.expand({**data, **given}, ()), "", base)
    except RecursionError:
        raise ServerError(f"{path or 'config'}: it is nested too deeply, or contains itself.") from None
    except ServerError as error:
        raise ServerError(f"{path or 'config'}: {error}") from None
    return Config(settings, base, path, expander.used, version)


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ServerError(f"cannot read it: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise ServerError(f"it is larger than the {MAX_BYTES >> 20} MiB that a config may have.")
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        raise ServerError(f"line {line + 1}: {_explain(error, text.splitlines()[: line + 1])}.") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        problem = str(error).partition("\n")[0]
        raise ServerError(f"it is not YAML in UTF-8: {problem}.") from None


def _explain(error: MarkedYAMLError, lines: list[bytes]) -> str:
    problem = str(error.problem).partition(" with value ")[0]
    if "'\\t'" in problem:
        return "found a tab. YAML is indented with spaces"
    if "double-quoted" in str(error.context):
        return f"{problem}. Put a path with backslashes in single quotes"
    if any("\xa0".encode() in line for line in lines[-2:]):
        return "found a no-break space here or in the line above. Type a plain space in its place"
    if "flow" in str(error.context) or "alias" in problem:
        return f"{problem}. Close each bracket, and put a value that holds ${{...}}, braces or * in quotes"
    return problem


def _check_count(values: int) -> int:
    if values > _MAX_VALUES:
        raise ServerError(
            f"it holds more than the {_MAX_VALUES:,} values that a config may have, with its aliases and merge "
            f"keys spelt out and each {_CHARACTERS_PER_VALUE} characters of text counted as one."
        )
    return values


def _count_values(node: Node, known: dict[Node, int]) -> int:
    """The values that a node stands for. Each node is visited once, however many aliases it has."""
    if isinstance(node, ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_PER_VALUE
    if node not in known:
        if isinstance(node, MappingNode):  # A key and its value count as one.
            inside = sum(
                _count_values(key, known) - 1 + _count_values(item, known) for key, item in node.value
            )
        else:
            inside = sum(_count_values(item, known) for item in node.value)
        known[node] = _check_count(1 + inside)
    return known[node]


class _Constructor(SafeConstructor):
    def construct_document(self, node: Any) -> Any:
        _count_values(node, {})  # Before the merge keys are followed, since that copies what they name.
        return super().construct_document(node)

    def flatten_mapping(self, node: Any) -> None:
        """ruamel does not look for a duplicate key in a mapping that has a merge key."""
        if getattr(node, "merge", None) is None:
            seen = set()
            for key, _ in node.value:
                if isinstance(key.value, str):
                    if key.value in seen:
                        raise ConstructorError(
                            None, None, f"found duplicate key {key.value!r}", key.start_mark
                        )
                    seen.add(key.value)
        super().flatten_mapping(node)


# A folder may be named after a day.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Expander:
    def __init__(self) -> None:
        self.used: dict[str, dict[str, str]] = {}
        self._values = 0

    def expand(self, value: Any, place: tuple[str, ...]) -> Any:
        self._count(1, value if isinstance(value, str) else "")
        if isinstance(value, Mapping):
            return {key: self.expand(item, (*place, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.expand(item, place) for item in value]
        if isinstance(value, str):
            return _VARIABLE.sub(
                lambda found: found[0][1:] if found[1] else self._look_up(found[2], place), value
            )
        return value

    def _count(self, values: int, text: str) -> None:
        self._values = _check_count(self._values + values + len(text) // _CHARACTERS_PER_VALUE)

    def _look_up(self, name: str, place: tuple[str, ...]) -> str:
        if not name.isidentifier():
            raise ServerError(
                f"{'.'.join(place)} uses ${{{name}}}. Write ${{NAME}}, or $${{ for a plain ${{."
            )
        if name not in os.environ:
            raise ServerError(f"{'.'.join(place)} uses ${{{name}}}, which is not set.")
        self._count(0, os.environ[name])
        if place[0] == "datasets" and len(place) > 1:
            self.used.setdefault(place[1], {})[name] = digest(os.environ[name])
        return os.environ[name]


def find_edit(config: Config, name: str, inputs: Inputs) -> str:
    """What has changed about this dataset, or nothing. It may take seconds, so never call it on the loop."""
    if changed := next(iter(inputs.changed_files()), None):
        return f"{changed.path} has changed since the server loaded it."
    if config.path is None or not config.path.exists():
        return ""
    if (version := file_version(str(config.path))) == config.version:
        return ""
    try:
        now = _identities_on_disk(config.path, version)
    except ServerError as error:
        return f"The config has been edited since the server started, and is now wrong. {error}"
    if now.get(name) != _identities(config).get(name):
        return f"The dataset {name!r} in {config.path} has been edited since the server started."
    return ""


@functools.lru_cache(maxsize=1)
def _identities_on_disk(path: Path, version: Version) -> dict[str, str]:
    return _identities(read_config(path, workers=1))


def _identities(config: Config) -> dict[str, str]:
    return {name: identity(dict(section)) for name, section in config.settings.datasets.items()}
