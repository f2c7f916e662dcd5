"""Lists a folder's files and splits, without walking more of it than is asked for."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loader_server.sources.labels.splits import are_splits, role
from loader_server.sources.storage.listing import is_junk, listing_errors, scan

Sources = dict[str, dict[str, Any]]
"""A `source:` section for each dataset, with `Path` objects for its paths."""

_DEEPEST = 6


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in scan(str(folder))[0]]


def files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with listing_errors(str(folder)):
        found = [path for path in folder.iterdir() if path.name.lower().endswith(suffixes)]
    return sorted(path for path in found if not is_junk(path.name) and path.is_file())


def images(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    """Listed as they are asked for, so that the first few are quick."""
    folders, names = scan(str(folder))
    yield from (folder / name for name in names)
    for name in folders if depth else ():
        yield from images(folder / name, depth - 1)


def split_name(text: str) -> str:
    """The dataset that a name such as `val2017` stands for. One that says nothing is for training."""
    if role(text) != "evaluation":
        return "train"
    return "test" if "test" in text.lower() else "val"


def by_split(paths: Iterable[Path], top: Path) -> dict[str, list[Path]]:
    """Grouped by dataset, in the order train, val, test. Paths that name no split count only if none does."""
    texts = {path: str(path.relative_to(top)) for path in paths}
    named = [path for path, text in texts.items() if role(text)] or list(texts)
    groups = {name: [p for p in named if split_name(texts[p]) == name] for name in ("train", "val", "test")}
    return {name: group for name, group in groups.items() if group}


def split_folders(folder: Path) -> dict[str, Path]:
    """Each split's folder. A folder without splits is the training set."""
    inside = subfolders(folder)
    if not are_splits([each.name for each in inside]):
        return {"train": folder}
    return {name: min(group, key=lambda p: len(p.name)) for name, group in by_split(inside, folder).items()}


def unwrapped(folder: Path) -> Path:
    """Goes down through folders that hold only one other with images, as unpacking an archive leaves them."""
    for _ in range(_DEEPEST):
        inside = [each for each in subfolders(folder) if any(images(each))]
        if len(inside) != 1 or not subfolders(inside[0]) or any(images(folder, 0)):
            break
        folder = inside[0]
    return folder
