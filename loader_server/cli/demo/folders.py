"""Finds the images that the demo should use."""

from pathlib import Path

from loader_server.sources.labels.splits import are_splits, role
from loader_server.sources.storage.listing import scan

_DEEPEST = 6


def training_folder(folder: Path) -> Path:
    """Goes down into the training split, and through the folders that unpacking an archive leaves."""
    for _ in range(_DEEPEST):
        folders, images = scan(str(folder))
        if are_splits(folders):
            return folder / min(filter(role, folders), key=lambda name: (role(name) != "training", len(name)))
        filled = [name for name in folders if any(scan(str(folder / name)))]
        if images or len(filled) != 1 or not scan(str(folder / filled[0]))[0]:
            break
        folder /= filled[0]
    return folder
