"""Finding the images in a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote, unquote

from loader_server.decode.extensions import EXTENSIONS
from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import recorded_listing
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.storage.selection import Selection
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.urls import is_url, is_web


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def scan(
    folder: str,
    storage: Storage | None = None,
    progress: Progress | None = None,
    selection: Selection | None = None,
) -> tuple[list[str], list[str]]:
    """The sorted names of the folders and of the images directly in `folder`.

    On a web server, the folders' names are decoded. The images' are as a URL spells them.
    """
    storage = storage or Storage()
    folders, images = _scan(folder, storage, progress, selection or Selection())
    return list(map(_decoder(folder, storage), folders)), images


def _is_quoted(folder: str, storage: Storage) -> bool:
    return is_web(folder) and not storage.holds(folder)


def _decoder(folder: str, storage: Storage) -> Callable[[str], str]:
    return partial(unquote, errors="surrogateescape") if _is_quoted(folder, storage) else str


def _scan(
    folder: str, storage: Storage, progress: Progress | None, selection: Selection
) -> tuple[list[str], list[str]]:
    if storage.holds(folder):
        names = storage.members(folder)
    elif is_url(folder):
        names = run_in_subprocess(lambda: _remote_names(folder, storage))
    else:
        names = _local_names(folder, progress)
    folders, images = selection.split(names)
    if progress and is_url(folder):
        progress.add(len(images))
    order = _decoder(folder, storage) if is_web(folder) else None
    folders.sort(key=order)
    images.sort(key=order)
    return folders, images


def images_under(
    root: str, top: str, storage: Storage, progress: Progress, selection: Selection | None = None
) -> list[str]:
    """Every image below `root/top`, relative to `root`, in the order of torchvision's ImageFolder."""
    top = quote(top, "/!$&'()*+,;=@", errors="surrogateescape") if _is_quoted(root, storage) else top
    selection = selection or Selection()
    found: dict[str, list[str]] = {}
    pending = [(top, [root])]
    while pending:
        folder, above = pending.pop()
        path = f"{root}/{folder}"
        if folder == top or not leads_back(path, above):
            folders, found[folder] = _scan(path, storage, progress, selection)
            pending += [(f"{folder}/{name}", [*above, path]) for name in folders]
    order = _decoder(root, storage)
    return [f"{folder}/{name}" for folder in sorted(found, key=order) for name in found[folder]]


def files_in(root: str, storage: Storage, selection: Selection) -> list[str]:
    """Every selected file in `root` and below it."""
    progress = Progress(root, "files")
    folders, loose = scan(root, storage, progress, selection)
    return loose + [
        name for folder in folders for name in images_under(root, folder, storage, progress, selection)
    ]


def leads_back(folder: str, above: Iterable[str]) -> bool:
    """Whether it is a link to one of the folders that led to it, or to one that holds those."""
    if not os.path.islink(folder):
        return False
    target = os.path.realpath(folder)
    return any(os.path.commonpath([target, os.path.realpath(path)]) == target for path in above)


def _local_names(folder: str, progress: Progress | None) -> list[str]:
    names = []
    with listing_errors(folder), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                names.append(f"{entry.name}/")
            elif entry.is_symlink() and os.path.isdir(entry):
                if not leads_back(entry.path, [folder]):
                    names.append(f"{entry.name}/")
            else:
                names.append(entry.name)
                if progress and is_image(entry.name):
                    progress.add()
    return names


def _remote_names(folder: str, storage: Storage) -> list[str]:
    def list_folder() -> list[str]:
        return [f"{name}/" if entry.is_folder else name for name, entry in storage.entries(folder).items()]

    with listing_errors(folder):
        return [name for name in recorded_listing(folder, list_folder) if name]


@contextmanager
def listing_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and not is_url(folder)
        hint = " A relative path starts at the config file's folder." if missing else ""
        raise ServerError(f"cannot list the folder {folder}: {error.strerror}.{hint}") from None
