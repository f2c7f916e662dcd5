"""Matching images with their masks by name."""

import os
from collections.abc import Iterable, Iterator

from loader_server.decode.extensions import EXTENSIONS
from loader_server.errors import ServerError


class Stems:
    """Files by stem: the path below `root`, without the extension and the suffix."""

    def __init__(self, root: str, names: Iterable[str], suffix: str) -> None:
        self.root = root
        self.files: dict[str, list[str]] = {}
        self._by_last_part: dict[str, list[str]] = {}
        self._ending = _without_extension(suffix)
        extension = suffix.removeprefix(self._ending).lower()
        for name in names:
            stem, found = os.path.splitext(name)
            if stem.endswith(self._ending) and extension in ("", found.lower()):
                stem = stem.removesuffix(self._ending)
                if stem not in self.files:
                    self._by_last_part.setdefault(stem.rpartition("/")[2], []).append(stem)
                self.files.setdefault(stem, []).append(name)

    def find(self, stem: str) -> str | None:
        """This stem or else, since folders may be laid out differently, the one with the same last part."""
        stems = [stem] if stem in self.files else self._by_last_part.get(stem.rpartition("/")[2], [])
        names = [name for each in stems for name in self.files[each]]
        if len(names) > 1:
            raise ServerError(
                f"both {names[0]} and {names[1]} in {self.root} go by the name {stem!r}. Tell them "
                "apart with image_suffix or mask_suffix."
            )
        return stems[0] if stems else None

    def listed_in(self, split: str, text: str) -> Iterator[str]:
        """The stems that a split file names, one a line, with or without folder, suffix and extension."""
        for number, line in enumerate(text.splitlines(), 1):
            if name := line.strip().replace("\\", "/"):
                stem = self.find(name) or self.find(_without_extension(name).removesuffix(self._ending))
                if stem is None:
                    raise ServerError(
                        f"line {number} of {split} names {name!r:.200}, which is not in {self.root}."
                    )
                yield stem


def pair_up(images: Stems, masks: Stems, stems: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The names of each image and its mask."""
    owners: dict[str, str] = {}
    for stem in stems:
        images.find(stem)  # Refuses a.jpg beside a.png.
        image, mask = images.files[stem][0], masks.find(stem)
        if mask is None:
            example = next(iter(masks.files.values()))[0]
            raise ServerError(
                f"{images.root}/{image} has no mask in {masks.root}, whose masks have names like {example}. Add "
                "it, list the images to use in a `split` file, or set image_suffix and mask_suffix."
            )
        if owners.setdefault(mask, image) != image:
            raise ServerError(
                f"both {owners[mask]} and {image} in {images.root} match the mask {masks.files[mask][0]}. Give "
                "the masks the same subfolders as the images."
            )
        yield image, masks.files[mask][0]


def _without_extension(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name
