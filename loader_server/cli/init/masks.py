"""Finds masks: images of few values whose names pair up with those of other images."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loader_server.cli.init.inventory import (
    Dataset,
    Inventory,
    base_name,
    below,
    common_folder,
    extension,
    few,
    grouped,
    is_below,
    nearness,
    parent,
    split_of,
    stem,
)
from loader_server.decode.extensions import JPEG
from loader_server.decode.whole import decoding
from loader_server.errors import BadSample
from loader_server.sources.labels.splits import without_role

PHOTO, BLURRED, COLOURS, NUMBERS = range(4)
"""How much an image is like a mask. A blurred one is nearly all black and white, as a mask saved as JPEG is."""
_FEW_VALUES = 64
_SIDE = 256
_MOST_RULES = 100
_COLOUR = re.compile(r"^([^,\n]+)" + r", *(25[0-5]|2[0-4]\d|1?\d?\d)" * 3 + r" *$", re.MULTILINE)
"""A row of a table of name, red, green and blue."""
_OF_OBJECTS = re.compile("inst|object", re.IGNORECASE)


class Look(NamedTuple):
    size: tuple[int, int]
    likeness: int
    values: NDArray[Any]
    """Of a small copy. A colour is 0xRRGGBB."""


class Looks(dict[str, Look]):
    """Opens each image when it is first asked for."""

    def __init__(self, top: Path) -> None:
        self._top = top

    def __missing__(self, file: str) -> Look:
        self[file] = Look((0, 0), PHOTO, np.zeros((1, 1), np.int64))
        with contextlib.suppress(BadSample), decoding(), Image.open(self._top / file) as image:
            self[file] = _look(image)
        return self[file]

    def is_mask_of(self, mask: str, image: str) -> bool:
        return self[mask].likeness > self[image].likeness and self[mask].size == self[image].size


def _look(image: Image.Image) -> Look:
    size, is_lossy, is_flat = image.size, image.format == "JPEG", len(image.getbands()) == 1
    small = image.resize((min(size[0], _SIDE), min(size[1], _SIDE)), Image.Resampling.NEAREST)
    values = np.asarray(small if is_flat else small.convert("RGB")).astype(np.int32)
    is_grey = is_flat or not np.ptp(values, axis=2).any()
    if not is_flat:
        values = values[..., 0] if is_grey else values @ np.array([1 << 16, 1 << 8, 1], np.int32)
    distinct = np.unique(values)
    if len(distinct) == 1:
        likeness = NUMBERS if is_flat and not is_lossy and distinct[0] < _FEW_VALUES else PHOTO
    elif len(distinct) <= min(_FEW_VALUES, max(values.size // 4, 2)) and not is_lossy:
        likeness = NUMBERS if is_flat or (is_grey and distinct[-1] < _FEW_VALUES) else COLOURS
    else:
        is_stark = is_grey and distinct[0] < 32 and 224 <= distinct[-1] < 256
        likeness = BLURRED if is_stark and np.mean((values < 32) | (values >= 224)) > 0.9 else PHOTO
    return Look(size, likeness, values if is_grey else values | 1 << 24)


class _Rule(NamedTuple):
    """How the path of an image becomes that of its mask."""

    images: str
    masks: str
    image_suffix: str
    mask_suffix: str
    by_name: bool = False
    """Whether only the images are in subfolders."""

    def pairs(self, files: list[str]) -> dict[str, str]:
        """The mask of each image, or nothing if many of the would-be masks have no image."""

        def keyed(names: list[str], root: str, suffix: str) -> dict[str, str]:
            ends = (
                (name, name if "." in suffix and name.endswith(suffix) else name.rpartition(".")[0])
                for name in names
                if is_below(name, root)
            )
            return {below(end, root).removesuffix(suffix): name for name, end in ends if end.endswith(suffix)}

        if len(self.images) > len(self.masks) or (self.images == self.masks and not self.mask_suffix):
            images = keyed(files, self.images, self.image_suffix)
            taken = set(images.values())
            masks = keyed([file for file in files if file not in taken], self.masks, self.mask_suffix)
        else:
            masks = keyed(files, self.masks, self.mask_suffix)
            taken = set(masks.values())
            images = keyed([file for file in files if file not in taken], self.images, self.image_suffix)
        images = {base_name(key): image for key, image in images.items()} if self.by_name else images
        pairs = {images[key]: mask for key, mask in masks.items() if key in images}
        return pairs if 2 * len(pairs) > len(masks) else {}

    @property
    def kind(self) -> str:
        return f"{without_role(self.masks)}/{self.mask_suffix}"


class _Pair(NamedTuple):
    image: str
    mask: str
    rule: _Rule


def find_masks(inventory: Inventory, looks: Looks) -> None:
    pairs = list(_pairs(inventory, looks))
    for name, group in grouped(pairs, lambda pair: split_of(parent(pair.image)) or "train").items():
        kinds = list(grouped(group, lambda pair: pair.rule.kind).values())
        ranks = [_rank(kind, looks) for kind in kinds]
        best = kinds[ranks.index(min(ranks))]
        masks = {pair.image: pair.mask for pair in best}
        for kind, rank in zip(kinds, ranks, strict=True):
            others = {pair.image: pair.mask for pair in kind}
            if kind is best:
                continue
            if masks.keys().isdisjoint(others):  # Such as those of another class folder.
                best, masks = best + kind, masks | others
            elif rank[:2] > min(ranks)[:2] or _is_finer(others, masks, looks):
                inventory.pass_over("other forms of the masks", others.values())
            else:
                inventory.refuse("a second set of masks for the same images", others.values())
        _add(inventory, name, best, looks)
    if pairs:
        endings = {pair.rule.mask_suffix.rpartition("_")[0] for pair in pairs} - {""}
        cores = {
            stem(pair.image).removesuffix(pair.rule.image_suffix) + end for pair in pairs for end in endings
        }
        inventory.pass_over(
            "other forms of the masks",
            [file for file in inventory.unplaced if stem(file).rpartition("_")[0] in cores],
        )
        inventory.pass_over(
            "boxes and outlines, beside the masks",
            [f for f in inventory.ending_in(".xml", ".json", ".mat") if stem(f) in inventory.by_stem],
        )


def _pairs(inventory: Inventory, looks: Looks) -> Iterator[_Pair]:
    """Each rule comes from one mask, and is tried on all names and on a few more files."""
    files, stems = inventory.images(), sorted(inventory.by_stem)
    paired: set[str] = set()
    masked: set[str] = set()
    tried: dict[_Rule, dict[str, str]] = {}

    def merit(rule: _Rule) -> tuple[Any, ...]:
        """A mask of colours must not pass for the image of a mask of numbers."""
        is_drawn = looks[next(iter(tried[rule]))].likeness >= COLOURS
        return not is_drawn, len(tried[rule]), not rule.by_name, nearness(rule.masks, rule.images)

    while len(tried) < _MOST_RULES:
        before, rest = len(paired), [file for file in files if file not in paired and file not in masked]
        lossless = [file for file in rest if not file.lower().endswith(JPEG)]
        folders = few(list(grouped(rest, parent).values()), 12)
        for mask in [*few(lossless, 24), *few(rest, 8), *(file for each in folders for file in each[:2])]:
            rules = [] if mask in paired else list(_rules(mask, inventory, stems, looks))
            tried |= {rule: rule.pairs(files) for rule in rules if rule not in tried}
            rules = [
                rule
                for rule in rules
                if _holds(tried[rule], looks) and paired.isdisjoint(tried[rule].values())
            ]
            if rules:
                rule = max(rules, key=merit)
                yield from (_Pair(image, each, rule) for image, each in tried[rule].items())
                paired.update(tried[rule].values())
                masked.update(tried[rule])
        if len(paired) == before:
            return


def _rules(mask: str, inventory: Inventory, stems: list[str], looks: Looks) -> Iterator[_Rule]:
    name = stem(mask)
    for cut in range(len(name), 0, -1):
        core, suffix = name[:cut], name[cut:]
        if core[-1] in "_-. " or (core[-1].isdigit() and suffix[:1].isdigit()):
            continue
        names = [core]  # The image may have a suffix too, which then starts with a separator.
        for separator in "_-." if not suffix[:1].isalnum() else "":
            start = bisect.bisect_left(stems, core + separator)
            ends = (each[cut + 1 :] for each in stems[start : start + 8] if each.startswith(core + separator))
            names += [
                core + separator + end for end in ends if end[:1].isalpha() and separator + end != suffix
            ]
        images = [image for each in names for image in inventory.by_stem.get(each, ())[:200] if image != mask]
        images = [image for image in images if image in inventory.unplaced]
        images = [image for image in images if nearness(parent(mask), parent(image))[0] >= 0]
        for image in sorted(images, key=lambda image: nearness(parent(mask), parent(image)))[-6:]:
            if looks.is_mask_of(mask, image):
                ours, theirs = parent(image), parent(mask)
                while (ours or theirs) and base_name(ours) == base_name(theirs):
                    ours, theirs = parent(ours), parent(theirs)
                ending = extension(mask) if ours == theirs and stem(image) == name else suffix
                yield _Rule(ours, theirs, stem(image)[cut:], ending)
                if not is_below(mask, parent(ours)) and not split_of(base_name(ours)):
                    yield _Rule(parent(ours), theirs, stem(image)[cut:], ending, by_name=True)


def _holds(pairs: dict[str, str], looks: Looks) -> bool:
    seen = few(list(pairs.items()), 5)
    likely = sum(looks.is_mask_of(mask, image) for image, mask in seen)
    blank = sum(not np.ptp(looks[mask].values) and not looks.is_mask_of(mask, image) for image, mask in seen)
    return 2 * likely > len(seen) - blank


def _rank(pairs: list[_Pair], looks: Looks) -> tuple[bool, bool, int]:
    """Lowest for the masks that hold class numbers."""
    seen = [looks[pair.mask].values for pair in few(pairs, 5)]
    counts = sum(len(np.unique(values)) for values in seen)
    return bool(_OF_OBJECTS.search(pairs[0].rule.kind)), max(values.max() for values in seen) > 255, counts


def _is_finer(others: dict[str, str], masks: dict[str, str], looks: Looks) -> bool:
    """Whether each of the others' values lies within one class of the masks."""
    for image in few(sorted(others.keys() & masks.keys()), 5):
        fine, coarse = looks[others[image]].values.astype(np.int64), looks[masks[image]].values
        if fine.shape != coarse.shape or len(np.unique(fine << 32 | coarse)) > len(np.unique(fine)):
            return False
    return True


def _add(inventory: Inventory, name: str, pairs: list[_Pair], looks: Looks) -> None:
    images, masks, rule = [pair.image for pair in pairs], [pair.mask for pair in pairs], pairs[0].rule
    root = common_folder(images)
    source: dict[str, Any] = {
        "type": "segmentation", "images": inventory.top / root, "masks": inventory.top / common_folder(masks)
    }  # fmt: skip
    source |= {key: getattr(rule, key) for key in ("image_suffix", "mask_suffix") if getattr(rule, key)}
    earlier = [each.source for each in inventory.datasets.values() if each.source["type"] == "segmentation"]
    meaning = _meaning(inventory, [looks[mask] for mask in few(masks, 50)], earlier)
    for each in (source, *earlier):
        each.update(meaning)
    if len(set(map(parent, images))) > 1:
        inventory.remarks.append(
            "The masks are the labels: the names of the images' subfolders are not served."
        )
    by_name = {stem(image).removesuffix(rule.image_suffix): image for image in images}
    lists = {} if split_of(root) else _split_lists(inventory, by_name)
    for split, (file, listed) in lists.items():
        inventory.add(split, Dataset(source | {"split": inventory.top / file}, listed), [file, *masks])
    if not lists:
        inventory.add(name, Dataset(source, images), masks)
    else:
        inventory.pass_over(
            "images that no split's list names", [f for f in inventory.images() if is_below(f, root)]
        )


def _split_lists(inventory: Inventory, images: dict[str, str]) -> dict[str, tuple[str, list[str]]]:
    lists = {}
    for file in sorted(
        inventory.ending_in(".txt"), key=lambda file: (-len(base_name(file)), "seg" in file.lower())
    ):
        if split := split_of(base_name(file)):
            names = [line.strip() for line in inventory.text(file, -1).splitlines() if line.strip()]
            listed = [images.get(base_name(name)) or images.get(stem(name), "") for name in names]
            if listed and all(listed):
                lists[split] = file, listed
    return lists


def _meaning(inventory: Inventory, seen: list[Look], earlier: list[dict[str, Any]]) -> dict[str, Any]:
    """The keys that say what the masks' values stand for, in these and in the earlier splits."""
    known: dict[Any, int] = next((each.get("label_map", {}) for each in earlier), {})
    values = sorted(set(itertools.chain.from_iterable(np.unique(look.values).tolist() for look in seen)))
    if any(look.likeness == BLURRED for look in seen):
        return {"label_map": {"0-127": 0, "128-255": 1}}
    if values[-1] < 1 << 24 and not any(str(key)[0] == "#" for key in known):
        return {"label_map": known or {0: 0, 255: 1}} if known or values in ([0, 255], [255]) else {}
    colours = [f"#{value & 0xFFFFFF if value >> 24 else value * 0x10101:06x}" for value in values]
    for file in inventory.ending_in(".csv", ".txt")[:20] if not earlier else ():
        palette = {
            f"#{bytes(map(int, rgb)).hex()}": name.strip()
            for name, *rgb in _COLOUR.findall(inventory.text(file))
        }
        if palette.keys() >= set(colours):
            inventory.use([file])
            return {
                "label_map": {colour: n for n, colour in enumerate(palette)},
                "classes": list(palette.values()),
            }
    if earlier and "classes" in earlier[0]:
        return {"label_map": known, "classes": earlier[0]["classes"]}
    inventory.remarks.append(
        "The masks hold colours. `label_map` numbers those of the masks that were opened."
    )
    return {"label_map": {colour: n for n, colour in enumerate(dict.fromkeys([*known, *sorted(colours)]))}}
