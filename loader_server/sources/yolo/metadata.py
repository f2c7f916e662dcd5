"""What a YOLO dataset's yaml or list of classes says, and where such a file lies."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from loader_server.errors import ServerError
from loader_server.runtime.inputs.recorder import looking_around, unrecorded
from loader_server.sources.detection.categories import MAX_LABEL
from loader_server.sources.labels.splits import role
from loader_server.sources.storage.listing import scan
from loader_server.sources.storage.selection import Selection
from loader_server.sources.storage.storage import Storage

EXTENSIONS = (".yaml", ".yml", ".names", ".txt")
KptShape = tuple[Annotated[int, Field(gt=0, le=10_000)], Annotated[int, Field(ge=2, le=3)]]

_LISTS = ("classes.txt", "_classes.txt", "_darknet.labels")
_NUMBERED = re.compile(r"(\d+)\s*[\s:,]\s*(\S.*)")
_HAS_NAMES = re.compile(rb"^(\xef\xbb\xbf)?\s*[\"']?names[\"']?\s*:", re.MULTILINE)


def _numbered(names: Any) -> Any:
    return dict(enumerate(names)) if isinstance(names, list) else names


class Metadata(BaseModel):
    """The keys are those of Ultralytics' files."""

    names: Annotated[dict[Annotated[int, Field(ge=0, lt=MAX_LABEL)], str], BeforeValidator(_numbered)] = {}
    kpt_shape: KptShape | Literal[False] | None = None
    kpt_names: dict[str, list[str]] = {}
    flip_idx: list[int] | None = None


def is_list_of_classes(name: str) -> bool:
    return name.lower() in _LISTS or name.lower().endswith(".names")


def read_metadata(path: str, storage: Storage) -> Metadata:
    try:
        text = storage.read_whole(path).decode("utf-8-sig")
        is_yaml = path.lower().endswith((".yaml", ".yml"))
        found = Metadata.model_validate(YAML(typ="base").load(text) if is_yaml else {"names": _listed(text)})
    except ValidationError as error:
        first = error.errors()[0]
        raise ServerError(
            f"{path} cannot be used: {'.'.join(map(str, first['loc'][:2]))}: {first['msg']}."
        ) from None
    except (ValueError, YAMLError, RecursionError) as error:
        raise ServerError(f"cannot read the classes in {path}: {' '.join(str(error).split())}.") from None
    if not found.names:
        raise ServerError(f"{path} names no classes. Add them, or list them in `classes`.")
    return found


def _listed(text: str) -> list[str]:
    lines = [line.strip() for line in text.rstrip().splitlines()]
    if "" in lines:
        raise ValueError(
            f"line {lines.index('') + 1} is empty, and may or may not count as a class. Remove it"
        )
    numbered = [
        found for n, line in enumerate(lines) if (found := _NUMBERED.fullmatch(line)) and found[1] == str(n)
    ]
    return [found[2] for found in numbered] if len(numbered) == len(lines) else lines


def find_metadata(labels: str, storage: Storage) -> tuple[str, Metadata] | None:
    """The nearest, from the folder of labels up to the dataset's own. A yaml comes before a list beside it."""
    parent = os.path.dirname(labels)
    is_nested = role(name := os.path.basename(parent)) or name.lower() in ("labels", "images")
    for folder in [labels, parent, os.path.dirname(parent)][: 3 if is_nested else 2]:
        with looking_around(), unrecorded():
            try:
                names = scan(folder, storage, None, Selection([".yaml", ".yml", ".names", *_LISTS]))[1]
            except ServerError:
                continue
            yamls = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
            yamls = [name for name in yamls if _HAS_NAMES.search(storage.read_whole(f"{folder}/{name}"))]
        paths = [f"{folder}/{name}" for name in (*yamls, *filter(is_list_of_classes, names))]
        found = [read_metadata(path, storage) for path in paths]
        for path, other in zip(paths, found, strict=True):
            if other.names != found[0].names:
                raise ServerError(
                    f"{paths[0]} and {path} name different classes. Choose with `classes: {path}`."
                )
        if paths:
            return paths[0], found[0]
    return None
