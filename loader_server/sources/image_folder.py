"""A folder with a subfolder for each class, or a flat folder without labels."""

import contextlib
import os
from typing import Literal

import numpy as np

from loader_protocol.hashing import digest
from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.runtime.logs import Progress, log
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import Context, Source
from loader_server.sources.fields.sidecars import is_folder, with_sidecars
from loader_server.sources.fields.spec import FieldsSpec
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import OWN
from loader_server.sources.labels.numbering import Numbering
from loader_server.sources.labels.splits import are_splits, role
from loader_server.sources.names import Names
from loader_server.sources.storage.listing import EXTENSIONS, images_under, scan
from loader_server.sources.storage.storage import each
from loader_server.sources.storage.urls import is_url

_STRAY_SHARE = 0.01
"""Up to this share of the images, or one, may lie beside the class folders: a cover image or a chart."""


class ImageFolderSpec(FieldsSpec):
    type: Literal["image_folder"]
    root: Location

    @property
    def place(self) -> str:
        return self.root

    def neighbours(self, folder: str) -> list[str]:
        return self.classes_at(folder)

    def classes_at(self, place: str) -> list[str]:
        with contextlib.suppress(ServerError):
            return scan(place, self.storage())[0]
        return []

    def open(self, context: Context) -> Source:
        labels = any(map(is_folder, self.fields.values())) if self.fields else self.labels
        names, counts = run_in_subprocess(
            self.model_copy(update={"labels": labels})._index, is_url(self.root)
        )
        if self.fields:
            if self.role(context) != "evaluation":
                self._numbers(counts, Numbering(list(counts)))  # It refuses a class folder without images.
            return with_sidecars(
                self, context, names, counts, lambda n: FileSource(self.root, n, self.storage())
            )
        source = FileSource(self.root, names, self.storage())
        if counts:
            numbering = self.numbering(Numbering(list(counts)), context)
            source.classes = numbering.by_label()
            source.labels = np.repeat(self._numbers(counts, numbering), list(counts.values()))
        elif self.labels and self.classes is not None:
            raise ServerError(f"{self.root} has no class folders, so `classes:` cannot apply.")
        source.fingerprint = digest(names.digest(), source.classes)
        return source

    def _index(self) -> tuple[Names, dict[str, int]]:
        """The images, and how many each class folder has. There are no counts if there are no labels."""
        storage, progress = self.storage(), Progress(self.root, "images")
        folders, loose = scan(self.root, storage, progress)
        inferring = self.labels and self.classes is None
        if inferring and are_splits(folders):
            self._refuse_level([name for name in folders if role(name)])
        names, counts = Names(() if self.labels else loose), {}
        listed = each(lambda top: images_under(self.root, top, storage, progress), folders, is_url(self.root))
        for folder, images in zip(folders, listed, strict=True):
            counts[folder] = len(images)
            for image in images:
                names.append(image)
        if not names and not loose:
            raise ServerError(f"there are no images in {self.root} (looked for {', '.join(EXTENSIONS)}).")
        if not names or not self.labels:
            return names or Names(loose), {}
        filled = [folder for folder, count in counts.items() if count]
        if inferring and loose and (len(filled) == 1 or len(loose) > max(1, _STRAY_SHARE * len(names))):
            raise ServerError(
                f"{self.root} has {len(loose):,} images that are in no class folder, such as {loose[0]}, and "
                f"{len(names):,} that are. Move them, or write `labels: false` to serve all without labels, or "
                f"`classes: {OWN}` to leave them out."
            )
        if inferring and len(filled) == 1:
            subfolders = {name.split("/")[1] for name in names if name.count("/") > 1}
            if len(subfolders) > 1:
                self._refuse_level(filled)
        if loose:
            log.info("%s: left out %d in no class folder, such as %s.", self.root, len(loose), loose[0])
        return names, counts

    def _refuse_level(self, folders: list[str]) -> None:
        inner = min(folders, key=lambda name: role(name) != "training")
        raise ServerError(
            f"{self.root} is one level too high: {' and '.join(folders[:3])} would be taken for classes. Write "
            f"`root: {os.path.join(self.root, inner)}`, with a dataset for each split. If that is what you "
            f"mean, write `classes: {OWN}`, or `labels: false` for no labels."
        )

    def _numbers(self, counts: dict[str, int], numbering: Numbering) -> list[int]:
        numbers = numbering.numbers(list(counts))
        for (name, count), number in zip(counts.items(), numbers, strict=True):
            if count and number is None:
                raise ServerError(f"{self.root}: {numbering.unknown(name)}".rstrip())
            if not count and not numbering.origin and self.classes is None:
                raise ServerError(
                    f"the class folder {self.root}/{name} has no images. Remove it, or write `classes: {OWN}` "
                    "to keep its number."
                )
        return [number or 0 for number in numbers]
