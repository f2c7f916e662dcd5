"""Notices when a dataset's section, or a file that it was built from, has changed since it was loaded."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from loader_server.config.model import Config
from loader_server.config.reader import read_config
from loader_server.errors import ServerError

_HASHED_BYTES = 1 << 20


def file_version(path: str | Path) -> str:
    """Small files go by their content, so that saving one unchanged is no edit."""
    try:
        stat = Path(path).stat()
        if stat.st_size > _HASHED_BYTES:
            return f"{stat.st_size}:{stat.st_mtime_ns}"
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return ""


def find_edit(config: Config, name: str, watched: Mapping[str, str]) -> str:
    """What has changed about this dataset, or nothing."""
    for path, version in watched.items():
        if file_version(path) != version:
            return f"{path} has changed since the server loaded it."
    if config.path is None or not config.path.exists():
        return ""
    try:
        now = read_config(config.path, workers=1).settings.datasets
    except ServerError as error:
        return f"The config has been edited since the server started, and is now wrong. {error}"
    if now.get(name) != config.settings.datasets.get(name):
        return f"The dataset {name!r} in {config.path} has been edited since the server started."
    return ""
