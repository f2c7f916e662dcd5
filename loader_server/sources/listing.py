"""Finding the images in a folder."""

import os
from pathlib import Path

from loader_server.errors import ServerError

EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def scan(folder: str) -> tuple[list[str], list[str]]:
    """The sorted names of the folders and of the images directly in `folder`."""
    folders, images = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(EXTENSIONS):
                    images.append(entry.name)
    except OSError as error:
        raise ServerError(f"cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(folders), sorted(images)


def images_under(root: str, top: str) -> list[str]:
    """Every image below `root/top`, relative to `root`, in the order of torchvision's ImageFolder."""
    found: dict[str, list[str]] = {}
    pending = [(top, frozenset({Path(root).resolve()}))]
    while pending:
        folder, above = pending.pop()
        real = Path(root, folder).resolve()
        if real not in above:  # Or it is a link back up.
            folders, found[folder] = scan(f"{root}/{folder}")
            pending += [(f"{folder}/{name}", above | {real}) for name in folders]
    return [f"{folder}/{name}" for folder in sorted(found) for name in found[folder]]
