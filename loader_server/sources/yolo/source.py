"""Images with a text file of boxes, polygons or keypoints each, in YOLO's format."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from loader_protocol.hashing import digest
from loader_server.config.fields import Location, locate
from loader_server.errors import BadSample, ServerError
from loader_server.runtime.inputs.recorder import looking_around, unrecorded
from loader_server.runtime.logs import log
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.boxes import Boxes
from loader_server.sample.keypoints import Keypoints
from loader_server.sources.base import Context, Source, blaming_file
from loader_server.sources.detection.categories import Categories
from loader_server.sources.detection.flips import partner_table
from loader_server.sources.detection.outlines import draw_outlines, pack_outline
from loader_server.sources.detection.source import DetectionSource, DetectionSpec
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import Classes
from loader_server.sources.labels.numbering import BACKGROUND
from loader_server.sources.storage.listing import files_in
from loader_server.sources.storage.remote_files import IN_FLIGHT
from loader_server.sources.storage.selection import Extensions, Selection
from loader_server.sources.storage.storage import Storage, each
from loader_server.sources.storage.urls import is_url
from loader_server.sources.yolo.index import YoloIndex
from loader_server.sources.yolo.lines import BadLine, Layout, pose_shape
from loader_server.sources.yolo.metadata import EXTENSIONS, KptShape, Metadata, find_metadata, read_metadata

_LOOKS = 500
"""How many label files tell polygons from keypoints."""


class YoloSpec(DetectionSpec):
    type: Literal["yolo"]
    labels: Location | None = None
    classes: Classes = None
    """A list or a file says what the numbers in the label files stand for, so a name may come twice."""
    kpt_shape: KptShape | Literal[False] | None = None
    extensions: Extensions | None = None

    @property
    def place(self) -> str:
        return self.labels or re.sub(r"(.*/)images(?=/|$)", r"\1labels", self.images, count=1)

    @property
    def states_labels(self) -> bool:
        return isinstance(self.classes, str) and not self.classes.lower().endswith(EXTENSIONS)

    def open(self, context: Context) -> Source:
        storage = self.storage()
        metadata = run_in_subprocess(lambda: self._metadata(storage, context), is_url(self.place))
        names = metadata.names or self._borrowed_names(context)
        index = run_in_subprocess(lambda: self._index(storage, metadata))  # The child's lists end with it.
        index.name_classes(names)
        partners = self._partners(index, metadata) if self.keypoints else None
        return YoloSource(self, index, self.renumber(index, context), storage, partners)

    def _metadata(self, storage: Storage, context: Context) -> Metadata:
        if isinstance(self.classes, str) and not self.states_labels:
            return read_metadata(locate(self.classes, context.base), storage)
        if isinstance(self.classes, list):
            found = None
            # The list settles any doubt. Only keypoints are looked up.
            with contextlib.suppress(ServerError):
                found = find_metadata(self.place, storage)
            names = dict(enumerate(self.classes[self.classes[:1] == [BACKGROUND] :]))
            return (found[1] if found else Metadata()).model_copy(update={"names": names})
        if found := find_metadata(self.place, storage):
            log.info("%s: the classes are named in %s.", context.name, found[0])
        return found[1] if found else Metadata()

    def _borrowed_names(self, context: Context) -> dict[int, str]:
        """Where nothing names the classes, their numbers mean what they do in the training set."""
        stated = self.stated(context) if self.states_labels else None
        for name in [str(self.classes)] if stated else self.training_sets(context)[0]:
            if isinstance(source := context.source_of(name), YoloSource):
                return {
                    n: text for n, text in zip(source.category_ids, source.classes, strict=True) if n >= 0
                }
        return dict(enumerate(name for name in stated.classes if name != BACKGROUND)) if stated else {}

    def _index(self, storage: Storage, metadata: Metadata) -> YoloIndex:
        root, selection, texts = self.place, Selection(self.extensions), Selection([".txt"])
        if not (images := files_in(self.images, storage, selection)):
            raise ServerError(f"there are no images in {self.images}{selection.instead()}.")
        selection.refuse_loss(self.images)
        with looking_around():  # A label file that comes later is served.
            files = files_in(root, storage, texts)
        index = YoloIndex(images, files, self.images, root)
        if f"{root}/".startswith(f"{self.images}/"):
            selection.used(".txt", len(files))
        elif not self.images.startswith(f"{root}/"):
            index.left_out.update({f"{what} among the labels": n for what, n in texts.left_out().items()})
        index.left_out.update(selection.left_out())

        def read(number: int) -> bytes:
            path = f"{root}/{index.files[number]}"
            try:
                if not index.has_file[number]:
                    return b""
                return storage.fetch(path)[0] if is_url(path) else storage.read(path)
            except OSError as error:
                raise ServerError(f"cannot read {path}: {error.strerror}.") from None

        with unrecorded():  # They are read again with their image, so an edit needs no restart.
            contents = each(read, range(len(images)), is_url(root), IN_FLIGHT)
            ends = np.flatnonzero(index.has_file)[:_LOOKS]
            first = list(itertools.islice(contents, ends[-1] + 1))
            index.take(itertools.chain(first, contents), self._layout(metadata, first), self.keypoints)
        return index

    def _layout(self, metadata: Metadata, files: list[bytes]) -> Layout:
        shape = metadata.kpt_shape if self.kpt_shape is None else self.kpt_shape
        try:
            pose = pose_shape(files) if shape is None and not self.masks else shape or None
        except ValueError as error:
            raise ServerError(f"{self.place}: {error}.") from None
        if self.keypoints and not pose:
            raise ServerError(
                f"no keypoints were found in {self.place}. Say how many numbers they are with `kpt_shape`, such "
                "as [17, 3], or leave out `keypoints: true`."
            )
        return Layout(pose, max(metadata.names) + 1 if metadata.names else None, self.masks)

    def _partners(self, index: YoloIndex, metadata: Metadata) -> NDArray[np.int16]:
        assert index.layout.pose
        count, given, order = index.layout.pose[0], metadata.kpt_names, metadata.flip_idx
        pairs = self.flip_pairs
        if pairs is None and order is not None:
            if sorted(order) != list(range(count)) or [order[n] for n in order] != sorted(order):
                raise ServerError(
                    f"the dataset's flip_idx does not pair its {count} keypoints. Write `flip_pairs`."
                )
            pairs = list(enumerate(order))
        names = [given.get(str(n)) or given.get(name, []) for name, n in zip(*index.categories, strict=True)]
        return partner_table([own if len(own) == count else [] for own in names], count, pairs)


class YoloSource(DetectionSource):
    """A label file is read with its image, and is part of the sample's version."""

    reads_more_files = True

    def __init__(
        self,
        spec: YoloSpec,
        index: YoloIndex,
        categories: Categories,
        storage: Storage,
        partners: NDArray[np.int16] | None,
    ) -> None:
        super().__init__(spec.images, index, categories, storage)
        self._root, self._files = spec.place, FileSource(spec.place, index.files, storage)
        self._may_exist = index.has_file | (not is_url(spec.place))
        self._layout = index.layout._replace(class_count=len(index.served_labels) - 1)
        self._labels, self._partners = index.served_labels, partners
        flips = None if partners is None else partners.tolist()
        self.read_options = digest("yolo", list(self._layout), self._labels.tolist(), flips)

    def boxes(self, index: int, height: int, width: int) -> Boxes:
        path = self._files.name(index)
        with blaming_file(f"has the label file {path}"):
            text = self._text(index)
        try:
            rows = self._layout.rows(text)
        except BadLine as error:
            raise BadSample(f"has the label file {path}, {error}") from None
        own = np.array([row.category + 1 for row in rows], np.int64)
        if not (labels := self._labels[own]).all():
            raise BadSample(f"has a class in {path} that has no label. Restart the server to be told which")
        corners = np.array([row.corners for row in rows]).reshape(-1, 4) * (width, height, width, height)
        masks = keypoints = None
        if self._layout.needs_polygons:
            polygons = (np.reshape(row.polygon, (-1, 2)) * (width, height) for row in rows)
            masks = draw_outlines([pack_outline(p.ravel().tolist()) for p in polygons], height, width, path)
        if self._partners is not None:
            points = np.array([row.points for row in rows]).reshape(-1, self._partners.shape[1], 3)
            keypoints = Keypoints(points * (width, height, 1), self._partners[own])
        crowds = np.zeros(len(rows), bool)
        return Boxes(corners, labels, crowds, masks, height, width, keypoints=keypoints).clipped()

    def _text(self, index: int) -> bytes:
        try:
            return self._files.read_bytes(index) if self._may_exist[index] else b""
        except FileNotFoundError:
            if os.path.isdir(self._root) and not os.path.islink(self._files.name(index)):
                return b""
            raise

    def _with_files(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if self._may_exist[index]] if self._files.is_remote else []

    def file_version(self, index: int) -> bytes:
        version = super().file_version(index)
        with contextlib.suppress(FileNotFoundError):
            version += self._files.file_version(index) if self._may_exist[index] else b""
        return version

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        super().refresh(indices, pass_count)
        self._files.refresh(self._with_files(indices), pass_count)

    def read_ahead(self, indices: Sequence[int]) -> None:
        super().read_ahead(indices)
        self._files.read_ahead(self._with_files(indices))

    def is_being_written(self, index: int) -> bool:
        return super().is_being_written(index) or self._files.is_being_written(index)

    def make_versions_last(self) -> None:
        super().make_versions_last()
        self._files.make_versions_last()
