"""Images with a mask of class numbers each, matched by name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from loader_protocol.hashing import digest
from loader_server.config.fields import Location
from loader_server.errors import ServerError
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, SampleKey, Source
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import OWN, Classes, ClassesSpec, log_origin
from loader_server.sources.labels.splits import are_twin_paths, are_twins, role
from loader_server.sources.names import Names
from loader_server.sources.segmentation.masks import Entries, Label, MaskFiles, mask_reader
from loader_server.sources.segmentation.pairing import Stems, pair_up
from loader_server.sources.storage.listing import files_in
from loader_server.sources.storage.selection import Extensions, Selection
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.urls import is_url


class SegmentationSpec(ClassesSpec):
    task = "segmentation"

    type: Literal["segmentation"]
    images: Location
    masks: Location
    image_suffix: str = ""
    mask_suffix: str = ""
    extensions: Extensions | None = None
    split: Location | None = None
    label_map: Entries | None = None
    ignore: Label = 255
    classes: Classes = None
    """Only names the labels, so a name may come twice."""
    storage_options: dict[str, Any] = {}

    @property
    def place(self) -> str:
        return self.split or self.images

    def open(self, context: Context) -> Source:
        storage = Storage(self.storage_options)
        # In a child, so that its long lists end with it.
        image_names, mask_names, left_out = run_in_subprocess(lambda: self._pairs(storage))
        reader = mask_reader(self.label_map, self.ignore, self, context)
        masks = MaskFiles(FileSource(self.masks, mask_names, storage), reader)
        source = SegmentationSource(self.images, image_names, storage, masks)
        source.left_out.update(left_out)
        if stated := self.stated(context):
            source.classes = stated.by_label()
            log_origin(stated, context)
        meaning = sorted((self.label_map or {}).items())
        source.read_options = digest(meaning, self.ignore)
        source.fingerprint = digest(image_names.digest(), mask_names.digest(), meaning, self.ignore)
        self._compare_maps(run_in_subprocess(masks.look, is_url(self.masks)), context)
        return source

    def _compare_maps(self, seen: set[int], context: Context) -> None:
        """Refuse to read a mask value as another class than the training set does."""
        if isinstance(self.classes, str) or role(context.name) != "evaluation":
            return
        for name, other in context.specs.items():
            is_twin = role(name) == "training" and are_twins(name, context.name)
            if not is_twin or not isinstance(other, SegmentationSpec):
                continue
            theirs = other.label_map or {}
            # Masks from elsewhere may already hold the labels that the training set's map gives.
            is_near = self.masks == other.masks or are_twin_paths(self.masks, other.masks)
            unmapped = seen - {self.ignore, *(() if is_near else theirs.values())}
            for value, label in (self.label_map or {str(n): n for n in sorted(unmapped)}).items():
                if isinstance(label, int) and isinstance(their := theirs.get(value), int) and their != label:
                    raise ServerError(
                        f"the mask value {value} becomes the label {label}, but {their} in the dataset {name!r}. "
                        "Give both the same `label_map`. If their masks use different values, write "
                        f"`classes: {name}` or `classes: {OWN}`."
                    )

    def _pairs(self, storage: Storage) -> tuple[Names, Names, Counter[str]]:
        selections = {root: Selection(self.extensions) for root in (self.images, self.masks)}
        listed = {root: files_in(root, storage, selection) for root, selection in selections.items()}
        image_files, mask_files = listed[self.images], listed[self.masks]
        if self.images == self.masks and self.image_suffix == self.mask_suffix:
            raise ServerError("images and masks share a folder. Tell them apart with mask_suffix.")
        # Either folder may hold the other's files. Those that the narrower rule takes are not the wider one's.
        sides = [(self.images, image_files, self.image_suffix), (self.masks, mask_files, self.mask_suffix)]
        found: dict[int, Stems] = {}
        taken: set[str] = set()
        for side in sorted((0, 1), key=lambda side: (-len(sides[side][0]), -len(sides[side][2]))):
            root, files, suffix = sides[side]
            found[side] = Stems(root, (name for name in files if f"{root}/{name}" not in taken), suffix)
            if not found[side].files:
                ending = f" whose names end in {suffix!r}" if suffix else ""
                raise ServerError(
                    f"there are no {('images', 'masks')[side]}{ending} in {root}{selections[root].instead()}."
                )
            taken = {f"{root}/{name}" for names in found[side].files.values() for name in names}
        images, masks = found[0], found[1]
        stems = images.listed_in(self.split, _text(self.split, storage)) if self.split else images.files
        image_names, mask_names = Names(), Names()
        for image, mask in pair_up(images, masks, stems):
            image_names.append(image)
            mask_names.append(mask)
        if not image_names:
            raise ServerError(f"{self.split} names no images.")
        selections[self.images].refuse_loss(self.images)
        left_out = sum((selection.left_out() for selection in selections.values()), Counter[str]())
        if not self.split:
            left_out["masks that have no image"] = len(masks.files) - len(image_names)
        named = {
            f"{side.root}/{name}"
            for side in (images, masks)
            for names in side.files.values()
            for name in names
        }
        everything = {f"{root}/{name}" for root, names in listed.items() for name in names}
        left_out["images whose names do not end in image_suffix or mask_suffix"] = len(everything - named)
        return image_names, mask_names, left_out


def _text(path: str, storage: Storage) -> str:
    try:
        return storage.read_whole(path).decode("utf-8-sig")
    except UnicodeError:
        raise ServerError(f"{path} is not text in UTF-8. Save it as that.") from None


class SegmentationSource(FileSource):
    field_names = ("image", "mask")
    reads_more_files = True

    def __init__(self, root: str, names: Names, storage: Storage, masks: MaskFiles) -> None:
        super().__init__(root, names, storage)
        self._masks, self._read_mask = masks.files, masks.read

    def file_version(self, index: int) -> bytes:
        return super().file_version(index) + self._masks.file_version(index)

    def refresh(self, indices: Sequence[int], pass_count: int) -> None:
        super().refresh(indices, pass_count)
        self._masks.refresh(indices, pass_count)

    def is_being_written(self, index: int) -> bool:
        return super().is_being_written(index) or self._masks.is_being_written(index)

    def make_versions_last(self) -> None:
        super().make_versions_last()
        self._masks.make_versions_last()

    def content(self) -> str:
        return digest(super().content(), self._masks.content())

    def read_ahead(self, indices: Sequence[int]) -> None:
        super().read_ahead(indices)
        self._masks.read_ahead(indices)

    def read(self, key: SampleKey, decode: Decode) -> Sample:
        image = decode(key.index, self.read_bytes)
        return Sample({"image": image, "mask": self._read_mask(key.index, *image.size)})
