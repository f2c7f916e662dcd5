"""The objects in an image: a box, a label and perhaps a mask for each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Annotation, AsTensor, Colour, Sides
from loader_server.sample.mask import Mask
from loader_server.sample.reader import Region
from loader_server.sample.resample import Filter
from loader_server.sample.warp import Matrix, WarpFilter, corners_moved

Corners = NDArray[np.float64]

_THINNEST = 0.01
"""Pixels. torchvision's models refuse a box with no width in float32."""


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

    def placed(self, corners: Corners, masks: Mask | None, height: int, width: int) -> Self:
        """With these corners, clipped to a canvas of this size. Objects that have left it are dropped."""
        corners = corners.clip(0, (width, height, width, height))
        kept = (corners[:, 2:] - corners[:, :2]).min(1) >= _THINNEST
        if masks and not kept.all():
            masks = replace(masks, planes=masks.planes[kept])
        return type(self)(
            corners[kept], self.labels[kept], self.crowds[kept], masks, height, width, self.format
        )

    def crop(self, window: Region) -> Self:
        top, left, height, width = window
        masks = self.masks and self.masks.crop(window)
        return self.placed(self.corners - (left, top, left, top), masks, height, width)

    def resize(self, height: int, width: int, kind: Filter = "bilinear", antialias: bool = True) -> Self:
        masks = self.masks and self.masks.resize(height, width)
        return self.placed(
            self.corners * ((width / self.width, height / self.height) * 2), masks, height, width
        )

    def flip(self, horizontal: bool) -> Self:
        axis, length = (0, self.width) if horizontal else (1, self.height)
        corners = self.corners.copy()
        corners[:, [axis, axis + 2]] = length - self.corners[:, [axis + 2, axis]]
        return replace(self, corners=corners, masks=self.masks and self.masks.flip(horizontal))

    def pad(self, sides: Sides, mode: str, fill: Colour = (0,)) -> Self:
        if mode != "constant":
            raise ServerError(
                f"has boxes, which the objects in {mode} padding would lack. Pad with a constant."
            )
        left, top, right, bottom = sides
        size = top + self.height + bottom, left + self.width + right
        masks = self.masks and self.masks.pad(sides, mode)
        return self.placed(np.add(self.corners, (left, top, left, top)), masks, *size)

    def warp(
        self, matrix: Matrix, height: int, width: int, kind: WarpFilter = "nearest", fill: Colour = (0,)
    ) -> Self:
        masks = self.masks and self.masks.warp(matrix, height, width)
        return self.placed(corners_moved(self.corners, matrix), masks, height, width)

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
        return {**target, "masks": self.masks.values} if self.masks else target

    def output(self) -> object:
        return {key: AsTensor(values) for key, values in self.target().items()}

    def to_torchvision(self) -> Any:
        import torch
        from torchvision.tv_tensors import BoundingBoxes

        plain = self.target()
        target = {key: torch.tensor(plain[key]) for key in ("labels", "iscrowd")}
        target["boxes"] = BoundingBoxes(
            plain["boxes"], format=self.format, canvas_size=(self.height, self.width)
        )
        return {**target, "masks": self.masks.to_torchvision()} if self.masks else target

    def from_torchvision(self, transformed: Any, height: int, width: int) -> Self:
        keys = [
            "boxes",
            "labels",
            *(["iscrowd"] if self.crowds.any() else []),
            *(["masks"] if self.masks else []),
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
        return replace(self, labels=labels, crowds=crowds, format=form).placed(corners, masks, height, width)
