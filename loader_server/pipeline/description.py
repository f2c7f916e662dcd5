"""All that decides a dataset's samples, written once. Every comparison of datasets hashes part of it."""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass

from loader_server.cache.pixels import libraries
from loader_server.config.identity import identity
from loader_server.config.model import DatasetConfig
from loader_server.pipeline.recipe import Recipe
from loader_server.sources.base import SourceSpec
from loader_server.transforms.chain import is_built_in
from loader_server.transforms.containers import describe

SHARING = ("source", "decoding", "prefix", "rest", "errors", "code", "files", "libraries")
"""Trainers share finished samples if all parts are equal."""
CACHING = ("decoding", "prefix", "prefix inputs", "prefix libraries", "libraries")
"""With the versions of a sample's files, these decide what the pixel cache holds for it."""
RECIPE = ("source options", "decoding", "prefix", "rest", "errors", "code")
"""Servers on several hosts must agree on these. Data and libraries are compared apart, to name the fault."""


@dataclass(frozen=True)
class Description:
    source: SourceSpec
    recipe: Recipe
    options: DatasetConfig
    code: list[str]
    """The digests of the user's modules."""
    files: dict[str, str]
    """A digest of each other file that the user's code read while it was built."""

    def identity(self, parts: tuple[str, ...] = SHARING) -> str:
        prefix, varying = self.recipe.prefix, list(self.recipe.varying.items())
        params = self.options.model_dump(include={"params"})
        values = {
            "source": self.source.identity,
            "source options": self.source.model_dump(include={"optimize", "parts"}),
            "decoding": self.options.model_dump(
                exclude={"source", "transforms", "params", "on_error", "max_bad"}
            ),
            "prefix": describe(prefix),
            "prefix inputs": (self.code, self.files) if any(each.runs_user_code for each in prefix) else None,
            "prefix libraries": None if all(map(is_built_in, prefix)) else _installed(),
            "rest": describe(self.recipe.rest) + ([varying, params] if varying else []),
            "errors": (self.options.on_error, self.options.max_bad),
            "code": self.code,
            "files": self.files,
            "libraries": libraries(),
        }
        return identity(*(values[part] for part in parts))


@functools.cache
def _installed() -> list[str]:
    """Every package with its version, since there is no telling which of them an external transform uses."""
    names: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
    return sorted(names)
