"""Images with a mask of class numbers each, matched by name."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from loader_protocol.hashing import digest
from loader_server.config.fields import Location
from loader_server.errors import BadSample, ServerError
from loader_server.runtime.logs import Progress
from loader_server.runtime.subprocesses import run_in_subprocess
from loader_server.sample.field import check_same_size
from loader_server.sample.mask import Mask
from loader_server.sample.sample import Sample
from loader_server.sources.base import Context, Decode, SampleKey, Source
from loader_server.sources.files import FileSource
from loader_server.sources.labels.classes import OWN, Classes, ClassesSpec, log_origin
from loader_server.sources.labels.splits import are_twin_paths, are_twins, role
from loader_server.sources.names import Names
from loader_server.sources.segmentation.masks import Entries, Label, LabelMap, MaskReader
from loader_server.sources.segmentation.pairing import Stems, pair_up
from loader_server.sources.storage.listing import images_under, scan
from loader_server.sources.storage.storage import Storage
from loader_server.sources.storage.urls import is_url

_FEWEST_LOOKS, _MOST_LOOKS = 8, 200
"""How many masks are read at the start: to find early what is wrong with all, and to call a set binary."""


class SegmentationSpec(ClassesSpec):
    task = "segmentation"

    type: Literal["segmentation"]
    images: Location
    masks: Location
    image_suffix: str = ""
    mask_suffix: str = ""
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
        image_names, mask_names = run_in_subprocess(
            lambda: self._pairs(storage)
        )  # The child's lists end with it.
        options = [context.datasets[name] for name, spec in context.specs.items() if self.same_as(spec)]
        exif = {option.exif == "apply" for option in options}
        reader = MaskReader(
            LabelMap(self.label_map, self.ignore) if self.label_map else None,
            self.ignore,
            exif.pop() if len(exif) == 1 else None,
            max(option.max_pixels for option in options),
        )
        masks = FileSource(self.masks, mask_names, storage)
        source = SegmentationSource(self.images, image_names, storage, masks, reader)
        if stated := self.stated(context):
            source.classes = stated.by_label()
            log_origin(stated, context)
        meaning = sorted((self.label_map or {}).items())
        source.read_options = digest(meaning, self.ignore)
        source.fingerprint = digest(image_names.digest(), mask_names.digest(), meaning, self.ignore)
        self._compare_maps(run_in_subprocess(source.look_at_masks, is_url(self.masks)), context)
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

    def _pairs(self, storage: Storage) -> tuple[Names, Names]:
        image_files, mask_files = _files(self.images, storage), _files(self.masks, storage)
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
                raise ServerError(f"there are no {('images', 'masks')[side]}{ending} in {root}.")
            taken = {f"{root}/{name}" for names in found[side].files.values() for name in names}
        images, masks = found[0], found[1]
        stems = images.listed_in(self.split, _text(self.split, storage)) if self.split else images.files
        image_names, mask_names = Names(), Names()
        for image, mask in pair_up(images, masks, stems):
            image_names.append(image)
            mask_names.append(mask)
        if not image_names:
            raise ServerError(f"{self.split} names no images.")
        return image_names, mask_names


def _files(root: str, storage: Storage) -> list[str]:
    progress = Progress(root, "files")
    folders, loose = scan(root, storage, progress)
    return loose + [name for folder in folders for name in images_under(root, folder, storage, progress)]


def _text(path: str, storage: Storage) -> str:
    try:
        with storage.open(path) as file:
            return file.read().decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ServerError(f"cannot read {path} as UTF-8 text: {error}.") from None


class SegmentationSource(FileSource):
    field_names = ("image", "mask")
    reads_more_files = True

    def __init__(
        self, root: str, names: Names, storage: Storage, masks: FileSource, reader: MaskReader
    ) -> None:
        super().__init__(root, names, storage)
        self._masks, self._reader = masks, reader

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
        return Sample({"image": image, "mask": self._mask(key.index, *image.size)})

    def _mask(self, index: int, height: int, width: int) -> Mask:
        name = self._masks.name(index)
        try:
            mask = self._reader(self._masks.read_bytes(index))
        except (BadSample, ServerError) as error:
            raise type(error)(f"has the mask {name}, which {error}") from None
        except (FileNotFoundError, PermissionError) as error:
            raise BadSample(f"has the mask {name}, which cannot be read ({error.strerror})") from None
        check_same_size((height, width), mask.values.shape, f"its mask {name} is")
        return mask

    def look_at_masks(self) -> set[int]:
        """Refuse what would fail on every sample, and masks in which 255 may be a class and not `ignore`.

        Gives the labels in the first few masks.
        """
        seen: set[int] = set()
        unclear, white = self._reader.label_map is None, False
        for count, index in enumerate(np.random.default_rng(0).permutation(self.size)):
            if count >= _FEWEST_LOOKS and (not unclear or (white and count >= _MOST_LOOKS)):
                break
            try:
                values = self._reader(self._masks.read_bytes(int(index))).values
            except (BadSample, OSError):  # That is reported when the sample is asked for.
                continue
            except ServerError as error:
                raise ServerError(f"{self._masks.name(int(index))} {error}") from None
            if count < _FEWEST_LOOKS:
                seen.update(np.unique(values).tolist())
            whites = values == 255
            unclear, white = unclear and not values[~whites].any(), white or bool(whites.any())
        if unclear and white:
            raise ServerError(
                f"masks such as {self._masks.name(0)} hold only 0 and 255, and a loss may skip 255. If it is the "
                "object, add `label_map: {0: 0, 255: 1}`; if it is to be skipped, `label_map: {255: ignore}`."
            )
        return seen
