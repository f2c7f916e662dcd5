"""Which files of a folder are served, and a count of the others."""

import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from loader_server.config.fields import OneOrMore
from loader_server.decode.extensions import EXTENSIONS, missing_decoder, way_to_serve
from loader_server.errors import ServerError

_JUNK = frozenset({
    "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found",
})  # fmt: skip
_NOT_DATA = frozenset({"thumbs.db", "desktop.ini", ".git", ".cache", ".ipynb_checkpoints", ".appledouble"})
_KINDS_NAMED = 8

Extensions = OneOrMore[Annotated[str, AfterValidator(lambda text: text and f".{text.lower().lstrip('*.')}")]]
"""The key `extensions`. An empty one stands for files that have none."""


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


class Selection:
    """Several threads may list with one."""

    def __init__(self, extensions: Sequence[str] | None = None) -> None:
        self._stated = extensions is not None
        self.extensions = tuple(extensions or (each for each in EXTENSIONS if not missing_decoder(each)))
        self._endings, self._bare = tuple(filter(None, self.extensions)), "" in self.extensions
        self._others: Counter[str] = Counter()
        self._hidden: Counter[str] = Counter()
        self._taken, self._lock = 0, threading.Lock()

    def split(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The folders and the images among these names, in which a folder's ends in a slash."""
        folders, images, others, hidden = [], [], [], []
        for name in names:
            lower, is_folder = name.lower(), name[-1] == "/"
            if is_junk(name[:-1] if is_folder else name):
                if name[0] == "." and not name.startswith("._") and lower.rstrip("/") not in _NOT_DATA:
                    hidden += ["folders"] if is_folder else ["images"] * lower.endswith(self._endings)
            elif is_folder:
                folders.append(name[:-1])
            elif lower.endswith(self._endings) or (self._bare and "." not in name):
                images.append(name)
            elif lower not in _NOT_DATA:
                others.append(os.path.splitext(lower)[1])
        with self._lock:
            self._taken += len(images)
            self._others.update(others)
            self._hidden.update(hidden)
        return folders, images

    def used(self, extension: str, count: int) -> None:
        """So many of the other files are served after all, as a field or as labels."""
        self._others[f".{extension.lower().rpartition('.')[2]}"] -= count

    def left_out(self) -> Counter[str]:
        reasons = Counter({f"{kind} whose names start with a dot": n for kind, n in self._hidden.items()})
        for rank, (extension, count) in enumerate((+self._others).most_common()):
            if rank < _KINDS_NAMED or extension in EXTENSIONS or way_to_serve(extension):
                reasons[self._describe(extension)] = count
            else:
                reasons["files of other kinds"] += count
        return reasons

    def _describe(self, extension: str) -> str:
        if self._stated and extension in EXTENSIONS:
            return f"{extension} files, which `extensions` does not list"
        way = way_to_serve(extension)
        return f"{extension} files{f' ({way})' * bool(way)}" if extension else "files with no extension"

    def refuse_loss(self, place: str) -> None:
        """Unless `extensions` asks for that, most of the pictures must not be left out."""
        lost = Counter({extension: n for extension, n in (+self._others).items() if way_to_serve(extension)})
        if not self._stated and lost.total() > self._taken:
            raise ServerError(
                f"{lost.total():,} of the {lost.total() + self._taken:,} pictures in {place} cannot be "
                f"served, most of them {self._describe(lost.most_common(1)[0][0])}. To serve only the rest, "
                "say which with `extensions`, such as `extensions: [.jpg, .png]`."
            )

    def instead(self) -> str:
        """Goes on from "there are no images"."""
        found = "; ".join(f"{reason}: {count:,}" for reason, count in self.left_out().most_common(3))
        return f", only {found} (`extensions` says which files are images)" if found else ""
