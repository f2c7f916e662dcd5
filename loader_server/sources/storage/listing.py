"""Finding the images in a folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote, unquote

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import recorded_listing
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.urls import is_url, is_web, redact

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
)  # fmt: skip

_JUNK = frozenset({
    "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found",
})  # fmt: skip


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def scan(
    folder: str, storage: Storage | None = None, progress: Progress | None = None
) -> tuple[list[str], list[str]]:
    """The sorted names of the folders and of the images directly in `folder`.

    On a web server, the folders' names are decoded. The images' are as a URL spells them.
    """
    folders, images = _scan(folder, storage, progress)
    return list(map(_decoder(folder), folders)), images


def _decoder(folder: str) -> Callable[[str], str]:
    return partial(unquote, errors="surrogateescape") if is_web(folder) else str


def _scan(folder: str, storage: Storage | None, progress: Progress | None) -> tuple[list[str], list[str]]:
    if is_url(folder):
        folders, images = run_in_subprocess(lambda: _scan_remote(folder, storage or Storage(), progress))
    else:
        folders, images = _scan_local(folder, progress)
    order = _decoder(folder) if is_web(folder) else None
    folders.sort(key=order)
    images.sort(key=order)
    return folders, images


def images_under(root: str, top: str, storage: Storage, progress: Progress) -> list[str]:
    """Every image below `root/top`, relative to `root`, in the order of torchvision's ImageFolder."""
    top = quote(top, "/!$&'()*+,;=@", errors="surrogateescape") if is_web(root) else top
    found: dict[str, list[str]] = {}
    pending: list[tuple[str, tuple[str, ...]]] = [(top, (_real(root),))]
    while pending:
        folder, above = pending.pop()
        real = _real(f"{root}/{folder}")
        if folder == top or not any(path.startswith(real) for path in above):  # Or links have led back up.
            folders, found[folder] = _scan(f"{root}/{folder}", storage, progress)
            pending += [(f"{folder}/{name}", (*above, real)) for name in folders]
    return [f"{folder}/{name}" for folder in sorted(found, key=_decoder(root)) for name in found[folder]]


def _real(folder: str) -> str:
    return os.path.join(folder if is_url(folder) else os.path.realpath(folder), "")


def _scan_local(folder: str, progress: Progress | None) -> tuple[list[str], list[str]]:
    folders, images = [], []
    with listing_errors(folder), os.scandir(folder) as entries:
        for entry in entries:
            if is_junk(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.is_symlink() and os.path.isdir(entry):
                if not _real(folder).startswith(_real(entry.path)):  # Or the link leads back up.
                    folders.append(entry.name)
            elif is_image(entry.name):
                images.append(entry.name)
                if progress:
                    progress.add()
    return folders, images


def _scan_remote(folder: str, storage: Storage, progress: Progress | None) -> tuple[list[str], list[str]]:
    def list_folder() -> list[str]:
        return [f"{name}/" if entry.is_folder else name for name, entry in storage.entries(folder).items()]

    with listing_errors(folder):
        names = [name for name in recorded_listing(folder, list_folder) if not is_junk(name.rstrip("/"))]
    images = list(filter(is_image, names))
    if progress:
        progress.add(len(images))
    return [name[:-1] for name in names if name.endswith("/")], images


@contextmanager
def listing_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and not is_url(folder)
        hint = " A relative path starts at the config file's folder." if missing else ""
        raise ServerError(f"cannot list the folder {redact(folder)}: {error.strerror}.{hint}") from None
