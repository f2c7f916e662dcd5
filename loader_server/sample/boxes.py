"""The objects in an image: a box, a label and perhaps a mask and keypoints for each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, AsTensor, Colour, Sides
from loader_server.sample.keypoints import UNKNOWN, Keypoints, is_mirrored, triangle
from loader_server.sample.mask import Mask
from loader_server.sample.reader import Region
from loader_server.sample.resample import Filter
from loader_server.sample.warp import Matrix, WarpFilter, corners_moved

Corners = NDArray[np.float64]

_THINNEST = 0.01
"""Pixels. torchvision's models refuse a box with no width in float32."""


def has_area(corners: Corners) -> NDArray[np.bool_]:
    sides = corners[:, 2:] - corners[:, :2]
    return np.minimum(sides[:, 0], sides[:, 1]) >= _THINNEST


@dataclass(frozen=True)
class Boxes(Annotation):
    corners: Corners
    """A row of left, top, right and bottom for each object."""
    labels: NDArray[np.int64]
    crowds: NDArray[np.bool_]
    masks: Mask | None
    height: int
    width: int
    format: str = "XYXY"
    """How the trainer gets them."""
    keypoints: Keypoints | None = None

    def clipped(self) -> Self:
        """Cut to the canvas, without the objects that lie outside it."""
        return self._placed(self.corners, self.masks, self.keypoints, self.height, self.width)

    def _placed(
        self, corners: Corners, masks: Mask | None, keypoints: Keypoints | None, height: int, width: int
    ) -> Self:
        corners = np.minimum(np.maximum(corners, 0), (width, height) * 2)
        keypoints = keypoints and keypoints.within(height, width)
        placed = type(self)(corners, self.labels, self.crowds, masks, height, width, self.format, keypoints)
        return placed.only(has_area(corners))

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """Without the other objects."""
        if kept.all():
            return self
        return replace(
            self,
            corners=self.corners[kept],
            labels=self.labels[kept],
            crowds=self.crowds[kept],
            masks=self.masks and replace(self.masks, planes=self.masks.planes[kept]),
            keypoints=self.keypoints and self.keypoints.rows(kept),
        )

    def _points(
        self, scale: tuple[float, float] = (1, 1), shift: tuple[int, int] = (0, 0)
    ) -> Keypoints | None:
        return self.keypoints and self.keypoints.moved(np.column_stack([np.diag(scale), shift]))

    def crop(self, window: Region) -> Self:
        top, left, height, width = window
        masks, points = self.masks and self.masks.crop(window), self._points(shift=(-left, -top))
        return self._placed(self.corners - (left, top, left, top), masks, points, height, width)

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        masks, scale = (
            self.masks and self.masks.resize(height, width),
            (width / self.width, height / self.height),
        )
        return self._placed(self.corners * (scale * 2), masks, self._points(scale), height, width)

    def flip(self, horizontal: bool) -> Self:
        axis, length = (0, self.width) if horizontal else (1, self.height)
        corners = self.corners.copy()
        corners[:, [axis, axis + 2]] = length - self.corners[:, [axis + 2, axis]]
        points = self._points((-1, 1), (length, 0)) if horizontal else self._points((1, -1), (0, length))
        masks, points = (
            self.masks and self.masks.flip(horizontal),
            points and points.within(self.height, self.width),
        )
        return replace(self, corners=corners, masks=masks, keypoints=points)

    def pad(self, sides: Sides, mode: str, fill: Colour = (0,)) -> Self:
        if mode != "constant":
            raise ServerError(
                f"has boxes, which the objects in {mode} padding would lack. Pad with a constant."
            )
        left, top, right, bottom = sides
        size = top + self.height + bottom, left + self.width + right
        masks, points = self.masks and self.masks.pad(sides, mode), self._points(shift=(left, top))
        return self._placed(np.add(self.corners, (left, top, left, top)), masks, points, *size)

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        masks = self.masks and self.masks.warp(matrix, height, width)
        points = self.keypoints and self.keypoints.moved(matrix)
        return self._placed(corners_moved(self.corners, matrix), masks, points, height, width)

    def target(self) -> dict[str, NDArray[Any]]:
        """As torchvision's detection models take it."""
        starts, sizes = self.corners[:, :2], self.corners[:, 2:] - self.corners[:, :2]
        halves = {"XYXY": (self.corners,), "XYWH": (starts, sizes), "CXCYWH": (starts + sizes / 2, sizes)}
        target: dict[str, NDArray[Any]] = {
            "boxes": np.hstack(halves[self.format]).astype(np.float32),
            "labels": self.labels,
            "area": sizes.prod(1).astype(np.float32),
            "iscrowd": self.crowds.astype(np.int64),
        }
        if self.keypoints:
            target["keypoints"] = self.keypoints.points.astype(np.float32)
        return {**target, "masks": self.masks.values} if self.masks else target

    def output(self) -> object:
        return {key: AsTensor(values) for key, values in self.target().items()}

    def to_torchvision(self) -> Any:
        import torch
        from torchvision import tv_tensors

        plain, size = self.target(), (self.height, self.width)
        target = {key: torch.tensor(plain[key]) for key in ("labels", "iscrowd")}
        target["boxes"] = tv_tensors.BoundingBoxes(plain["boxes"], format=self.format, canvas_size=size)
        if self.keypoints:
            if not hasattr(tv_tensors, "KeyPoints"):
                raise ServerError("has keypoints, which this torchvision cannot transform. Upgrade it.")
            target["keypoints"] = tv_tensors.KeyPoints(plain["keypoints"][..., :2].copy(), canvas_size=size)
            target["visibility"] = torch.tensor(plain["keypoints"][..., 2])
            target["handedness"] = tv_tensors.KeyPoints(triangle(*size), canvas_size=size)
        return {**target, "masks": self.masks.to_torchvision()} if self.masks else target

    def has_stray_keypoints(self, target: Any) -> bool:
        """Whether a transform has dropped boxes from the target, and left their keypoints in it."""
        if not self.keypoints or not isinstance(target, dict):
            return False
        labels, points, visibility = (
            len(target.get(key, ())) for key in ("labels", "keypoints", "visibility")
        )
        return "labels" in target and labels < points == visibility == len(self.labels)

    def labelled_by_row(self) -> Self:
        return replace(self, labels=np.arange(len(self.labels)))

    def realigned(self, target: dict[str, Any], kept: Any) -> dict[str, Any]:
        """With the keypoints of these rows. It stays as it is, to be refused, unless they have its labels."""
        rows = np.asarray(kept)
        if not np.array_equal(self.labels.take(rows, mode="clip"), np.asarray(target["labels"])):
            return target
        stray = [
            key for key in ("keypoints", "visibility", "iscrowd") if len(target.get(key, ())) > len(rows)
        ]
        return target | {key: np.asarray(target[key])[rows] for key in stray}

    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        keys = [
            "boxes",
            "labels",
            *(["iscrowd"] if self.crowds.any() else []),
            *(["masks"] if self.masks else []),
            *(["keypoints", "visibility"] if self.keypoints else []),
        ]
        if not isinstance(transformed, dict) or len({len(transformed.get(key, ())) for key in keys}) > 1:
            raise ServerError(f"needs a target with as many {' as '.join(keys)} back from each transform.")
        given = transformed["boxes"]
        form = given.format.value if hasattr(given, "canvas_size") else self.format
        if form not in ("XYXY", "XYWH", "CXCYWH"):
            raise ServerError(f"has {form} boxes after a transform. Use XYXY, XYWH or CXCYWH.")
        corners = np.asarray(given).astype(np.float64).reshape(-1, 4)
        if form == "CXCYWH":
            corners[:, :2] -= corners[:, 2:] / 2
        if form != "XYXY":
            corners[:, 2:] += corners[:, :2]
        labels = np.asarray(transformed["labels"]).astype(np.int64)
        crowds = np.asarray(transformed["iscrowd"] if "iscrowd" in keys else np.zeros(len(labels))).astype(
            bool
        )
        masks = self.masks and self.masks.from_torchvision(transformed["masks"], height, width)
        points = self.keypoints and self._keypoints_from(self.keypoints, transformed, labels)
        return replace(self, labels=labels, crowds=crowds, format=form)._placed(
            corners, masks, points, height, width
        )

    def _keypoints_from(
        self, before: Keypoints, target: dict[str, Any], labels: NDArray[np.int64]
    ) -> Keypoints:
        shape: tuple[int, int] = len(labels), before.points.shape[1]
        places, visibility = np.asarray(target["keypoints"]), np.asarray(target["visibility"])
        if places.shape != (*shape, 2) or visibility.shape != shape:
            raise ServerError(
                f"has keypoints of the shape {places.shape} and a visibility of {visibility.shape} after a "
                f"transform. Return {(*shape, 2)} and {shape}."
            )
        # A transform may drop, reorder or relabel objects, so the partners are found again by label.
        known = dict(zip(self.labels.tolist(), before.partners, strict=True))
        kinds = list({row.tobytes(): row for row in known.values()}.values())
        other = kinds[0] if len(kinds) == 1 else np.full(shape[1], UNKNOWN)
        partners = np.array([known.get(label, other) for label in labels.tolist()], np.int16).reshape(shape)
        mirrored = "handedness" in target and is_mirrored(target["handedness"])
        return replace(before, partners=partners).at(places, visibility, mirrored)
