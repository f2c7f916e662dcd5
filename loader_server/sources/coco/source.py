"""Images with boxes, and perhaps a mask for each box, from a JSON file in COCO's format."""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal

from numpy.typing import NDArray

from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.field import Each
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, SampleKey, Source
from loader_server.sources.coco.file import CocoFile
from loader_server.sources.coco.index import Categories, CocoIndex
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import FIX, ClassesSpec, agreed, log_origin, numberings
from loader_server.sources.labels.numbering import BACKGROUND, Numbering
from loader_server.sources.storage.storage import Storage


class CocoSpec(ClassesSpec):
    task = "detection"

    type: Literal["coco"]
    images: Location
    annotations: Location
    masks: bool = False
    crowds: Literal["drop", "keep"] = "drop"
    labels: Literal["contiguous", "category_id"] = "contiguous"
    storage_options: dict[str, Any] = {}

    @property
    def place(self) -> str:
        return self.annotations

    def open(self, context: Context) -> Source:
        if self.masks and not importlib.util.find_spec("pycocotools"):
            raise ServerError("`masks: true` needs pycocotools: pip install 'loader-server[coco]'.")
        storage = Storage(self.storage_options)
        # In a child, so that the memory which parsing takes goes back to the system.
        index = run_in_subprocess(lambda: self._index(storage))
        source = CocoSource(self.images, index, self._renumber(index, context), storage)
        if not source.spot_check():
            raise ServerError(
                f"the images of {self.annotations}, such as {source.name(0)}, are not there. Set `images` to "
                "the folder that their file names start from."
            )
        return source

    def _renumber(self, index: CocoIndex, context: Context) -> Categories:
        own, is_list = index.categories, isinstance(self.classes, list)
        if not (numbering := self.stated(context) or self._inherited(list(own.listed().values()), context)):
            return own
        if is_list and numbering.classes[:1] != [BACKGROUND]:
            numbering = numbering._replace(classes=[BACKGROUND, *numbering.classes])
        try:
            moves, classes = own.matches(numbering), numbering.by_label()
        except ValueError as error:
            raise ServerError(f"{self.annotations}: {error} {FIX}") from None
        if not is_list and (moves or self.classes is None):
            moves = own.with_extras(classes, moves)
        for label in index.labels_in_use():
            if label not in moves:
                raise ServerError(f"{self.annotations}: {numbering.unknown(own.names[label])}".rstrip())
        log_origin(numbering, context)
        index.relabel(moves)
        return own.renumbered(classes, moves)

    def _inherited(self, names: list[str], context: Context) -> Numbering | None:
        """A twin counts if it has one of the names, and another training set if it has most of them."""
        twins, alike = self.training_sets(context)
        rivals = numberings(twins or (alike if self.role(context) else []), context)
        shared = [len(names) - rival.numbers(names).count(None) for rival in rivals]
        if (most := max(shared, default=0)) <= (0 if twins else len(names) // 2):
            return None
        return agreed([rival for rival, count in zip(rivals, shared, strict=True) if count == most], names)

    def _index(self, storage: Storage) -> CocoIndex:
        try:
            with storage.open(self.annotations) as opened:
                file = CocoFile(self.annotations, opened.read(), self.masks)
        except OSError as error:
            raise ServerError(f"cannot read {self.annotations}: {error.strerror}.") from None
        return CocoIndex(file, self.crowds == "keep", self.labels == "category_id")


class CocoSource(FileSource):
    field_names = ("image", "target")

    def __init__(self, root: str, index: CocoIndex, categories: Categories, storage: Storage) -> None:
        super().__init__(root, index.names, storage)
        self.classes, self.category_ids = categories
        self.fingerprint = self.read_options = index.fingerprint()
        self._index = index

    def lists(self) -> dict[str, Callable[[int], Any]]:
        return {"paths": self.name, "image_ids": self._index.ids.item}

    def file_version(self, index: int) -> bytes:
        return super().file_version(index) + index.to_bytes(4)  # Two entries may name one file.

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        image = decode(key.index, self.read_bytes)
        return Sample({"image": image, "target": self._index.boxes(key.index, *image.size)})

    def columns(self) -> dict[str, NDArray[Any]]:
        return {"image_id": self._index.ids}

    def arrange(self, outputs: dict[str, Any]) -> object:
        return Each(outputs["image"]), Each({**outputs["target"], "image_id": outputs["image_id"]})
