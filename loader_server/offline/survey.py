"""Looks at a folder, and works out which sources would read it."""

from pathlib import Path

from loader_server.sources.listing import scan

_SPLITS = {"train": "train", "val": "val", "test": "test"}


def find_splits(folder: Path) -> dict[str, Path]:
    return {_SPLITS[name]: folder / name for name in scan(str(folder))[0] if name in _SPLITS}
