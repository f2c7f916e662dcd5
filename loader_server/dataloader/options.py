"""What a DataLoader takes beyond torch's arguments."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from loader_server.config.fields import parse
from loader_server.config.model import CacheConfig
from loader_server.errors import ServerError
from loader_server.intercept.session import Optimize


class Options(NamedTuple):
    cache: CacheConfig
    optimize: Optimize

    @classmethod
    def parse(cls, cache: Mapping[str, Any] | None, optimize: Optimize) -> Self:
        if optimize not in typing.get_args(Optimize):
            raise ValueError(f'optimize must be "auto", "exact" or "none", not {optimize!r}.')
        try:
            return cls(parse(CacheConfig, {} if cache is None else cache, "cache", Path.cwd()), optimize)
        except ServerError as error:
            raise ValueError(str(error)) from None
