"""A folder with a subfolder for each class, or a flat folder without labels."""

import contextlib
import os
from collections import Counter
from functools import partial
from typing import Literal

import numpy as np
from pydantic import PrivateAttr

from loader_protocol.hashing import digest
from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sources.base import Context, Source
from loader_server.sources.fields.sidecars import is_folder, with_sidecars
from loader_server.sources.fields.spec import FieldsSpec
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import OWN
from loader_server.sources.labels.numbering import Numbering
from loader_server.sources.labels.splits import are_splits, role
from loader_server.sources.names import Names
from loader_server.sources.shards.archive import Archive, find_archive
from loader_server.sources.storage.listing import images_under, scan
from loader_server.sources.storage.selection import Extensions, Selection
from loader_server.sources.storage.storage import Storage, each
from loader_server.sources.storage.urls import is_url

STRAY_SHARE = 0.01
"""Up to this share of the images, or one, may lie beside the class folders: a cover image or a chart."""


class ImageFolderSpec(FieldsSpec):
    type: Literal["image_folder"]
    root: Location
    """A folder, a zip or a tar, or a folder inside one."""
    extensions: Extensions | None = None

    _archive: Archive | None = PrivateAttr(None)

    @property
    def place(self) -> str:
        return self.root

    def neighbours(self, folder: str) -> list[str]:
        return self.classes_at(folder)

    def classes_at(self, place: str) -> list[str]:
        with contextlib.suppress(ServerError):
            return scan(place, self.storage())[0]
        return []

    def storage(self) -> Storage:
        return self._archive or super().storage()

    def open(self, context: Context) -> Source:
        root = self._enter_archive(context)
        names, counts, left_out = run_in_subprocess(lambda: self._index(root), is_url(root))
        if self.fields:
            if self.role(context) != "evaluation":  # Refuse a class folder without images.
                self._numbers(root, counts, Numbering(list(counts)))
            source = with_sidecars(
                self, context, names, counts, lambda n: FileSource(root, n, self.storage())
            )
            source.left_out.update(left_out)
            return source
        source = FileSource(root, names, self.storage())
        source.left_out.update(left_out)
        if counts:
            numbering = self.numbering(Numbering(list(counts)), context)
            source.classes = numbering.by_label()
            source.labels = np.repeat(self._numbers(root, counts, numbering), list(counts.values()))
        elif self.labels and self.classes is not None:
            raise ServerError(f"{root} has no class folders, so `classes:` cannot apply.")
        source.fingerprint = digest(names.digest(), source.classes)
        return source

    def _enter_archive(self, context: Context) -> str:
        """The folder that holds the classes. In an archive, one that wraps all else is passed through."""
        if (path := find_archive(self.root, super().storage())) is None:
            return self.root
        others = [spec._archive for spec in context.specs.values() if isinstance(spec, ImageFolderSpec)]
        opened = next((other for other in others if other and other.path == path), None)
        self._archive = opened or Archive(path, self.storage_options, context.cache_dir)
        root = self.root
        while self.root == path:
            folders, loose = scan(root, self._archive, None, Selection(self.extensions))
            if len(folders) != 1 or loose:
                break
            if self.classes is not None and not scan(f"{root}/{folders[0]}", self._archive)[0]:
                break  # It is the only class.
            root = f"{root}/{folders[0]}"
        return root

    def _index(self, root: str) -> tuple[Names, dict[str, int], Counter[str]]:
        """The images, how many each class folder has if there are labels, and what is left out."""
        storage, progress, selection = self.storage(), Progress(root, "images"), Selection(self.extensions)
        folders, loose = scan(root, storage, progress, selection)
        labels = any(map(is_folder, self.fields.values())) if self.fields else self.labels
        inferring = labels and self.classes is None
        if inferring and are_splits(folders):
            self._refuse_level(root, [name for name in folders if role(name)])
        names, counts = Names(() if labels else loose), {}
        listed = each(
            lambda top: images_under(root, top, storage, progress, selection), folders, is_url(root)
        )
        for folder, images in zip(folders, listed, strict=True):
            counts[folder] = len(images)
            for image in images:
                names.append(image)
        if not names and not loose:
            raise ServerError(f"there are no images in {root}{selection.instead()}.")
        for ending in {field.template or field.inside[0] for field in self.fields.values()}:
            selection.used(ending, len(names) + len(loose))
        selection.refuse_loss(root)
        left_out = selection.left_out() + (self._archive.left_out if self._archive else Counter())
        if not names or not labels:
            return names or Names(loose), {}, left_out
        filled = [folder for folder, count in counts.items() if count]
        if inferring and loose and (len(filled) == 1 or len(loose) > max(1, STRAY_SHARE * len(names))):
            raise ServerError(
                f"{root} has {len(loose):,} images that are in no class folder, such as {loose[0]}, and "
                f"{len(names):,} that are. Move them, or write `labels: false` to serve all without labels, or "
                f"`classes: {OWN}` to leave them out."
            )
        if inferring and len(filled) == 1:
            subfolders = {name.split("/")[1] for name in names if name.count("/") > 1}
            if len(subfolders) > 1:
                self._refuse_level(root, filled)
        if loose:
            left_out[f"images in no class folder, such as {loose[0]}"] = len(loose)
        return names, counts, left_out

    def _refuse_level(self, root: str, folders: list[str]) -> None:
        inner = min(folders, key=lambda name: role(name) != "training")
        raise ServerError(
            f"{root} is one level too high: {' and '.join(folders[:3])} would be taken for classes. Write "
            f"`root: {os.path.join(root, inner)}`, with a dataset for each split. If that is what you "
            f"mean, write `classes: {OWN}`, or `labels: false` for no labels."
        )

    def _numbers(self, root: str, counts: dict[str, int], numbering: Numbering) -> list[int]:
        numbers = numbering.numbers(list(counts))
        for (name, count), number in zip(counts.items(), numbers, strict=True):
            if count and number is None:
                raise ServerError(f"{root}: {numbering.unknown(name)}".rstrip())
            if not count and not numbering.origin and self.classes is None:
                found = run_in_subprocess(partial(self._others_in, root, name), is_url(root))
                raise ServerError(
                    f"the class folder {root}/{name} has no images{found}. Remove it, or write `classes: {OWN}` "
                    "to keep its number."
                )
        return [number or 0 for number in numbers]

    def _others_in(self, root: str, folder: str) -> str:
        selection = Selection(self.extensions)
        images_under(root, folder, self.storage(), Progress(root, "images"), selection)
        return selection.instead()
