"""A dataset's transforms: the prefix whose result is cached, and the chain that follows for given parameters."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from loader_protocol.messages import MAX_BUCKETS, ParamValue
from loader_protocol.text import suggest
from loader_server.config.model import DatasetConfig
from loader_server.config.params import defaults, substituted
from loader_server.errors import ServerError
from loader_server.transforms.chain import Chain, split_prefix
from loader_server.transforms.table import parse_transforms
from loader_server.transforms.transform import Transform


class Recipe:
    """The prefix ends before the first transform with a parameter, so that no value changes what is cached."""

    def __init__(self, name: str, options: DatasetConfig, base: Path) -> None:
        self._where, self._options, self._base = f"datasets.{name}", options, base
        self._defaults = defaults(options.params)
        used: list[set[str]] = [set() for _ in options.transforms]
        entries = [self._filled(entry, self._defaults, used[n]) for n, entry in enumerate(options.transforms)]
        if unused := options.params.keys() - set().union(*used):
            raise ServerError(
                f"{self._where}.params: no transform uses {min(unused)!r}. Write {{param: {min(unused)}}} in "
                "place of a transform's argument, or remove it."
            )
        self.transforms = self._parse(entries)
        """With each parameter at its default."""
        self.varying = {n: entry for n, entry in enumerate(options.transforms) if used[n]}
        """The entries that use a parameter, by their place in the list."""
        self._fixed = min(self.varying, default=len(entries))
        self.prefix, self._between = split_prefix(self.transforms[: self._fixed])
        self.rest = (*self._between, *self.transforms[self._fixed :])
        self.chain = functools.lru_cache(MAX_BUCKETS)(self._chain)
        """For the text that `read_params` gave. Raises `ServerError` if a transform refuses the values."""

    def _chain(self, params: str) -> Chain:
        if not params:
            return Chain(self.rest)
        values, transforms = self._defaults | json.loads(params), list(self.transforms)
        for number, entry in self.varying.items():
            [transforms[number]] = self._parse([self._filled(entry, values, set())])
        return Chain([*self._between, *transforms[self._fixed :]])

    def _parse(self, entries: list[object]) -> list[Transform]:
        return parse_transforms(entries, f"{self._where}.transforms", self._base)

    def _filled(self, entry: object, values: Mapping[str, ParamValue], used: set[str]) -> object:
        def look_up(name: str) -> ParamValue:
            if name not in values:
                raise ServerError(
                    f"{self._where}.transforms uses the parameter {name!r:.50}, which its `params` does not "
                    f"declare. {suggest(name, values) if values else f'Add `params: {{{name}: DEFAULT}}`.'}"
                )
            used.add(name)
            return values[name]

        return substituted(entry, look_up, bool(values))
