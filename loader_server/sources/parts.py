"""Finds the images, masks, boxes and points in what a user's Dataset returns, and puts them back once transformed.

Nothing that could be a mask is taken for an image, and nothing that could have a place in the image is left behind
when the image moves. Where the types do not say, the config's `parts` must.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from loader_server.errors import ServerError
from loader_server.intercept.image import as_lazy
from loader_server.sample.boxes import Boxes
from loader_server.sample.field import Annotation, Field, Opaque, Value
from loader_server.sample.image import LazyImage
from loader_server.sample.mask import Mask, narrowest
from loader_server.sample.points import Points
from loader_server.sample.sample import Sample
from loader_server.transforms.external import take_back

Path = tuple[Any, ...]
"""The keys and positions that lead to a part."""
Restore = Callable[[Any], dict[Path, Any]]
"""From a field's output to the parts that it stands for."""

_MAX_DEPTH = 64
_ARRAYS = (np.ndarray, torch.Tensor)
_COORDINATES = re.compile(r"(^|_)(b?box(es)?|(key)?points?|landmarks?)$", re.IGNORECASE)
_PER_OBJECT = ("labels", "iscrowd", "area", "masks")
"""The keys beside the boxes in a target of torchvision's detection models."""


@dataclass
class Structure:
    """What the Dataset returned. It is never written to, since the Dataset may keep it."""

    value: Any
    restorers: dict[str, Restore]

    def filled(self, outputs: Mapping[str, Any]) -> Any:
        parts = {}
        for name, restore in self.restorers.items():
            parts.update(restore(outputs[name]))
        return _replaced(self.value, parts)


def take_apart(value: Any, roles: Mapping[str, str], max_pixels: int) -> Sample:
    """A field for each part that transforms act on, and the `Structure` as the field "value"."""
    leaves: dict[Path, Any] = {}
    kinds: dict[Path, str] = {}
    unmet = set(roles)

    def visit(part: Any, path: Path, role: str) -> None:
        if roles and (name := _name(path)) in roles:
            role = roles[name]
            unmet.discard(name)
        if (children := _children(part)) is None:
            leaves[path], kinds[path] = part, "" if part is None else role or _kind(part, path)
        elif len(path) == _MAX_DEPTH:
            raise ServerError(
                f"holds itself, or is nested more than {_MAX_DEPTH} deep. Return a flatter sample."
            )
        else:
            for key, child in children:
                visit(child, (*path, key), role)

    visit(value, (), "")
    if unmet:
        found = ", ".join(_name(path) for path in list(leaves)[:20])
        raise ServerError(f"has no part {min(unmet)!r}, which the source's `parts` names. It has: {found}.")
    return _Fields(value, leaves, kinds, max_pixels).sample


class _Fields:
    def __init__(self, value: Any, leaves: dict[Path, Any], kinds: dict[Path, str], max_pixels: int) -> None:
        self._leaves, self._kinds, self._structure = leaves, kinds, Structure(value, {})
        self.sample = Sample({"value": Value(self._structure)})
        for path in self._images():
            image = dataclasses.replace(_image(leaves[path], path), max_pixels=max_pixels)
            self._add(path, image, lambda output, path=path: {path: output})  # type: ignore[misc]
            self._check_size(path, image.size, "Resize one in the Dataset")
        for path in self._of_kind("BoundingBoxes"):
            self._add_boxes(path)
        for path in self._of_kind("KeyPoints"):
            self._add_points(path)
        for path in self._of_kind("mask", "numbers", "Video"):
            leaf = leaves[path]
            if kinds[path] == "mask" or (kinds[path] == "numbers" and self._is_label_map(leaf)):
                self._add_mask(path)
            else:
                self._add(path, _Unmovable(path), lambda output: {})

    def _of_kind(self, *kinds: str) -> list[Path]:
        return [path for path, kind in self._kinds.items() if kind in kinds]

    def _add(self, path: Path, field: Field, restore: Restore) -> None:
        name = str(len(self.sample.fields))
        self.sample.fields[name], self._structure.restorers[name] = field, restore

    def _images(self) -> list[Path]:
        """Those that are known to be images or, without any, the only part that could be one."""
        images, unsure = self._of_kind("image"), self._of_kind("pixels")
        if not images and unsure:
            images.append(unsure.pop(0))
        if not images:
            raise ServerError(
                "has no image for its transforms. Return a Pillow image, a tensor of 1 or 3 x height x width, "
                "or an array of height x width x 1 or 3."
            )
        for path in unsure:
            if getattr(self._leaves[path], "mode", "") not in ("P", "1"):
                first, other = _name(images[0]), _name(path)
                raise ServerError(
                    f"has pixels at {first!r} and at {other!r}, and either may be a mask, which must not be "
                    f"blended. Say what each is (image, mask or keep) in the source, as in "
                    f"parts: {{{first}: image, {other}: mask}}, or return them as tv_tensors."
                )
            self._kinds[path] = "mask"
        return images

    def _check_size(self, path: Path, size: tuple[int, ...], fix: str) -> None:
        if size != (expected := self.sample.size):
            raise ServerError(
                f"has an image of {expected[1]} x {expected[0]}, but {_name(path)!r} is {size[1]} x {size[0]}, "
                f"and transforms move both alike. {fix}, or leave it out with parts: {{{_name(path)}: keep}}."
            )

    def _is_label_map(self, leaf: Any) -> bool:
        if not isinstance(leaf, _ARRAYS) or tuple(leaf.shape[-2:]) != self.sample.size or leaf.ndim > 3:
            return False
        return leaf.dtype.kind in "biu" if isinstance(leaf, np.ndarray) else not leaf.is_floating_point()

    def _mask(self, path: Path) -> tuple[Mask, Callable[[Mask], Any]]:
        """The field, and the way back to the part's own type, dtype and order of axes."""
        leaf = self._leaves[path]
        if isinstance(leaf, Image.Image):  # It arrives as it would without transforms.
            leaf = torch.from_numpy(np.atleast_3d(np.array(leaf)).transpose(2, 0, 1))
            leaf = leaf.view(torch.uint8) != 0 if leaf.dtype == torch.bool else leaf
        if not isinstance(leaf, _ARRAYS) or leaf.ndim not in (2, 3):
            raise ServerError(
                f"has no mask at {_name(path)!r}: that is {_described(leaf)}. Give it 2 or 3 axes."
            )
        if isinstance(leaf, torch.Tensor):
            plain = leaf.as_subclass(torch.Tensor)
            values = (plain.float() if plain.is_floating_point() else plain).numpy(force=True)
        else:
            values = leaf
        size = self.sample.size
        channels_last = values.ndim == 3 and values.shape[1:] != size and values.shape[:2] == size
        values = np.moveaxis(values, -1, 0) if channels_last else values
        self._check_size(path, values.shape[-2:], "Resize it in the Dataset, with nearest")
        planes = np.ascontiguousarray(
            values.astype(np.float32) if values.dtype.kind == "f" else narrowest(values, 0)
        )
        if values.dtype.kind != "f" and planes.dtype != np.uint8 and not np.array_equal(planes, values):
            raise ServerError(
                f"has values beyond 32 bits in the mask {_name(path)!r}. Number its classes anew."
            )

        def restore(mask: Mask) -> Any:
            moved = np.moveaxis(mask.values, 0, -1) if channels_last else mask.values
            if isinstance(leaf, np.ndarray):
                return moved.astype(leaf.dtype)
            return torch.from_numpy(moved.copy()).to(leaf.dtype).as_subclass(type(leaf))

        return _Mask(planes), restore

    def _add_mask(self, path: Path) -> None:
        mask, restore = self._mask(path)
        self._add(path, mask, lambda output: {path: restore(output)})

    def _add_points(self, path: Path) -> None:
        given = self._leaves[path]
        self._check_size(path, tuple(given.canvas_size), "Correct its canvas_size")

        def restore(moved: Points) -> dict[Path, Any]:
            return {path: _like(given, moved.places, moved.height, moved.width)}

        self._add(path, Points(given.double().numpy(force=True), *self.sample.size), restore)

    def _add_boxes(self, path: Path) -> None:
        """Objects that leave the image are dropped only if all that has a row for each is known."""
        given, (height, width) = self._leaves[path], self.sample.size
        self._check_size(path, tuple(given.canvas_size), "Correct its canvas_size")
        beside = self._per_object(path)
        target = {"boxes": given, "labels": np.arange(len(given))} | {
            k: self._leaves[p] for k, p in beside.items()
        }
        masks, restore_masks = self._mask(beside["masks"]) if "masks" in beside else (None, None)
        if masks:
            target["masks"] = masks.planes
        crowds = np.asarray(target.get("iscrowd", ()), bool)
        boxes = _Boxes(np.zeros(0), np.zeros(0, np.int64), crowds, masks, height, width)
        self._kinds.update(dict.fromkeys(beside.values(), ""))

        def restore(moved: Boxes) -> dict[Path, Any]:
            columns = moved.target()
            corners = columns["boxes"]
            if not beside:
                rows, corners = corners, np.zeros((len(given), 4), np.float32)
                corners[moved.labels] = rows
            result = _like(given, corners, moved.height, moved.width)
            result.format = type(given.format)[moved.format]
            parts = {path: result}
            for key, place in beside.items():
                if key == "masks" and restore_masks and moved.masks:
                    parts[place] = restore_masks(moved.masks)
                elif isinstance(old := self._leaves[place], np.ndarray):
                    parts[place] = columns[key].astype(old.dtype)
                else:
                    parts[place] = torch.from_numpy(columns[key]).to(old.dtype)
            return parts

        self._add(path, boxes.from_torchvision(target, height, width), restore)

    def _per_object(self, path: Path) -> dict[str, Path]:
        """The paths of the rest of a detection target. Empty if there is none, or if more may have such rows."""
        count = len(self._leaves[path])
        beside = {key: place for key in _PER_OBJECT if (place := (*path[:-1], key)) in self._leaves}
        for key, place in beside.items():
            leaf = self._leaves[place]
            if (
                not isinstance(leaf, _ARRAYS)
                or leaf.ndim != (3 if key == "masks" else 1)
                or len(leaf) != count
            ):
                return {}
            if self._kinds[place] == "keep" or (key in ("labels", "iscrowd") and (leaf % 1).any()):
                return {}
        known = {path, *beside.values(), *self._images(), (*path[:-1], "image_id")}
        for place, leaf in self._leaves.items():
            has_rows = getattr(leaf, "ndim", 0) > 0 or (len(place) > 1 and isinstance(place[-1], int))
            if has_rows and place not in known and self._kinds[place] != "keep":
                return {}
        return beside if "labels" in beside else {}


class _Mask(Mask):
    def output(self) -> Self:
        return self


class _Boxes(Boxes):
    def output(self) -> Self:
        return self


def _like(given: Any, coordinates: NDArray[Any], height: int, width: int) -> Any:
    """A tv_tensor of the same class and dtype, on a canvas of this size."""
    values = torch.from_numpy(coordinates if given.is_floating_point() else coordinates.round())
    result = values.to(given.dtype, copy=True).as_subclass(type(given))
    vars(result).update(vars(given), canvas_size=(height, width))
    return result


@dataclass(frozen=True)
class _Unmovable(Annotation):
    """May have a place in the image, but cannot be moved. Only a transform that moves pixels is refused."""

    path: Path

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        name = _name(self.path)
        raise ServerError(
            f"has numbers at {name!r} that may mark places in the image, and would not follow it. Return them as "
            f"tv_tensors.BoundingBoxes or KeyPoints, or set parts: {{{name}: mask}} in the source for a value at "
            f"each pixel, or parts: {{{name}: keep}} for what need not follow. Videos cannot follow."
        )

    crop = resize = flip = pad = warp = to_torchvision = from_torchvision = _refuse

    def output(self) -> None:
        return None


def _kind(leaf: Any, path: Path) -> str:
    """A role, the name of a tv_tensor, "pixels" for what could be an image, "numbers" for other tables, or ""."""
    if isinstance(leaf, torch.Tensor):
        for kind in type(leaf).__mro__:
            if kind.__module__.startswith("torchvision.tv_tensors") and kind.__name__ != "TVTensor":
                return {"Image": "image", "Mask": "mask"}.get(kind.__name__, kind.__name__)
    shape = tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else ()
    keys = [key for key in path if isinstance(key, str)]
    if isinstance(leaf, Image.Image) or len(shape) > 1:
        if keys and keys[-1].lower() in ("mask", "masks"):
            return "mask"
        if isinstance(leaf, Image.Image):
            return "pixels"
        dtype = str(leaf.dtype).removeprefix("torch.")
        if len(shape) == 2 and dtype == "uint8":
            return "pixels"
        if len(shape) == 3 and {shape[0], shape[2]} & {1, 3} and (dtype == "uint8" or "float" in dtype):
            return "pixels"
        if len(shape) > 2 or shape[0] != 1 or shape[1] <= 5:  # A tokenizer gives one long row.
            return "numbers"
    is_list = bool(shape) or (
        isinstance(leaf, int | float | np.number) and path and isinstance(path[-1], int)
    )
    return "numbers" if is_list and any(map(_COORDINATES.search, keys)) else ""


def _image(leaf: Any, path: Path) -> LazyImage:
    if isinstance(leaf, Image.Image):
        image = as_lazy(leaf) or take_back(leaf, Opaque(leaf))
        fix = 'Add .convert("RGB") in the Dataset.'
    else:
        image = take_back(
            leaf[None] if isinstance(leaf, torch.Tensor) and leaf.ndim == 2 else leaf, Opaque(leaf)
        )
        fix = "It must be uint8 or floats, with 1 or 3 channels: first in a tensor, and last in an array."
    if not isinstance(image, LazyImage):
        raise ServerError(f"has {_described(leaf)} at {_name(path)!r}, which transforms cannot take. {fix}")
    return image


def _described(leaf: Any) -> str:
    if isinstance(leaf, Image.Image):
        return f"a Pillow image in mode {leaf.mode}"
    kind = f"a {type(leaf).__name__}"
    return f"{kind} of {leaf.dtype} with the shape {tuple(leaf.shape)}" if isinstance(leaf, _ARRAYS) else kind


def _name(path: Path) -> str:
    return ".".join(map(str, path)) or "sample"


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, tuple | list):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)] + list(getattr(value, "__dict__", ()))
        return {
            name: getattr(value, name) for name in names if name[0] != "_" and hasattr(value, name)
        }.items()
    return None


def _replaced(value: Any, parts: dict[Path, Any]) -> Any:
    """A copy of the containers on the way to these parts."""
    if () in parts:
        return parts[()]
    below: dict[Any, dict[Path, Any]] = {}
    for path, part in parts.items():
        below.setdefault(path[0], {})[path[1:]] = part
    items = {key: _replaced(old, below[key]) if key in below else old for key, old in _children(value) or ()}
    if hasattr(value, "_fields"):
        return value._make(items.values())
    if isinstance(value, tuple | list):
        return tuple(items.values()) if isinstance(value, tuple) else list(items.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return items
    result = copy.copy(value)
    for key in below:
        if isinstance(result, dict):
            result[key] = items[key]
        else:
            object.__setattr__(result, key, items[key])  # It may be frozen.
    return result
