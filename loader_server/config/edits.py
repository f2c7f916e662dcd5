"""Notices when a dataset's section, or a file that it was built from, has changed since it was loaded."""

import functools
from pathlib import Path

from loader_server.config.identity import identity
from loader_server.config.model import Config
from loader_server.config.reader import read_config
from loader_server.errors import ServerError
from loader_server.runtime.inputs.records import Inputs, Version, file_version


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
