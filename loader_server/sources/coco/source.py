"""Images with boxes, and perhaps a mask and keypoints for each box, from a JSON file in COCO's format."""

from typing import Literal

from pydantic import Field

from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.boxes import Boxes
from loader_server.sources.base import Context, Source
from loader_server.sources.coco.file import CocoFile
from loader_server.sources.coco.index import CocoIndex
from loader_server.sources.detection.categories import Categories
from loader_server.sources.detection.source import DetectionSource, DetectionSpec
from loader_server.sources.storage.storage import Storage


class CocoSpec(DetectionSpec):
    type: Literal["coco"]
    annotations: Location
    crowds: Literal["drop", "keep"] | None = None
    labels: Literal["contiguous", "category_id"] = "contiguous"
    path_parts: int | None = Field(None, ge=1, description="Use only the last parts of each file_name.")

    @property
    def place(self) -> str:
        return self.annotations

    def open(self, context: Context) -> Source:
        storage = self.storage()
        # In a child, so that the memory which parsing takes goes back to the system.
        index = run_in_subprocess(lambda: self._index(storage))
        source = CocoSource(self.images, index, self.renumber(index, context), storage)
        if not source.spot_check():
            raise ServerError(
                f"the images of {self.annotations}, such as {source.name(0)}, are not there. Set `images` to "
                "the folder that their file names start from. If those hold another machine's folders, add "
                "`path_parts: 1`."
            )
        return source

    def _index(self, storage: Storage) -> CocoIndex:
        file = CocoFile(self.annotations, storage.read_whole(self.annotations), self.masks, self.keypoints)
        if parts := self.path_parts:
            before = len({image[1] for image in file.images})
            file.images = [(key, "/".join(name.split("/")[-parts:]), h, w) for key, name, h, w in file.images]
            if len({image[1] for image in file.images}) < before:
                raise ServerError(f"`path_parts: {parts}` gives two images one name. Use more parts.")
        return CocoIndex(file, self.crowds, self.labels == "category_id", self.flip_pairs)


class CocoSource(DetectionSource):
    def __init__(self, root: str, index: CocoIndex, categories: Categories, storage: Storage) -> None:
        super().__init__(root, index, categories, storage)
        self.read_options, self._index = self.fingerprint, index

    def boxes(self, index: int, height: int, width: int) -> Boxes:
        return self._index.boxes(index, height, width)

    def file_version(self, index: int) -> bytes:
        return super().file_version(index) + index.to_bytes(4)  # Two entries may name one file.
