"""Images with a list of objects each, whichever format describes them."""

import importlib.util
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes
from loader_server.sample.field import Each
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, SampleKey
from loader_server.sources.detection.categories import Categories
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import FIX, ClassesSpec, agreed, log_origin, numberings
from loader_server.sources.labels.numbering import BACKGROUND, Numbering
from loader_server.sources.names import Names
from loader_server.sources.storage.storage import Storage

UNSERVED_KEYPOINTS = "objects' keypoints (`keypoints: true` serves them)"
OUTSIDE_KEYPOINTS = "keypoints outside their image"
_FEW = 10


class ObjectIndex(ABC):
    """Its labels are those of `categories`, until `served_labels` turns them into what trainers get."""

    names: Names
    ids: NDArray[Any]
    categories: Categories
    """As the dataset alone numbers them."""
    served_labels: NDArray[np.int64]

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()

    @abstractmethod
    def labels_in_use(self) -> list[int]: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def relabel(self, moves: Mapping[int, int] | None) -> None:
        own = range(len(self.categories.ids))
        self.served_labels = np.array(own if moves is None else [moves.get(n, 0) for n in own], np.int64)

    def count_lost(self, without_area: int, lost: int, total: int, place: str) -> None:
        """`lost` are those without area, and those outside their image."""
        self.left_out["objects whose box has no area"] = without_area
        self.left_out["objects outside their image"] = lost - without_area
        if 2 * lost > total and (lost >= _FEW or lost == total):
            raise ServerError(
                f"{lost:,} of the {total:,} objects in {place} cannot be served: {without_area:,} have no "
                f"area, and {lost - without_area:,} lie outside their image. Check the order and the unit of the "
                "boxes' numbers."
            )


class DetectionSpec(ClassesSpec):
    task = "detection"

    images: Location
    masks: bool = False
    keypoints: bool = False
    flip_pairs: list[tuple[int | str, int | str]] | None = None
    storage_options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.flip_pairs is not None and not self.keypoints:
            raise ValueError("`flip_pairs` needs `keypoints: true`.")
        return self

    def storage(self) -> Storage:
        if self.masks and not importlib.util.find_spec("pycocotools"):
            raise ServerError("`masks: true` needs pycocotools: pip install 'loader-server[coco]'.")
        return Storage(self.storage_options)

    def renumber(self, index: ObjectIndex, context: Context) -> Categories:
        """Sets the index's `served_labels`, so that a name has the label that it has in the other splits."""
        own, stated = index.categories, self.stated(context) if self.states_labels else None
        is_list = self.states_labels and isinstance(self.classes, list)
        if not (numbering := stated or self._inherited(list(own.listed().values()), context)):
            index.relabel(None)
            return own
        if is_list and numbering.classes[:1] != [BACKGROUND]:
            numbering = numbering._replace(classes=[BACKGROUND, *numbering.classes])
        try:
            moves, classes = own.matches(numbering), numbering.by_label()
        except ValueError as error:
            raise ServerError(f"{self.place}: {error} {FIX}") from None
        if not is_list and (moves or not self.states_labels):
            moves = own.with_extras(classes, moves)
        for label in index.labels_in_use():
            if label not in moves:
                raise ServerError(f"{self.place}: {numbering.unknown(own.names[label])}".rstrip())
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


class DetectionSource(FileSource):
    field_names = ("image", "target")

    def __init__(self, root: str, index: ObjectIndex, categories: Categories, storage: Storage) -> None:
        super().__init__(root, index.names, storage)
        self.classes, self.category_ids = categories
        self.fingerprint = index.fingerprint()
        self.left_out.update(+index.left_out)
        self._ids = index.ids

    @abstractmethod
    def boxes(self, index: int, height: int, width: int) -> Boxes: ...

    def lists(self) -> dict[str, Callable[[int], Any]]:
        return {"paths": self.name, "image_ids": self._ids.item}

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        image = decode(key.index, self.read_bytes)
        return Sample({"image": image, "target": self.boxes(key.index, *image.size)})

    def columns(self) -> dict[str, NDArray[Any]]:
        return {"image_id": self._ids}

    def arrange(self, outputs: dict[str, Any]) -> object:
        return Each(outputs["image"]), Each({**outputs["target"], "image_id": outputs["image_id"]})
