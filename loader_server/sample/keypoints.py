"""The keypoints of the objects in an image."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import AsTensor, Field
from loader_server.sample.warp import Matrix, mirrors, points_moved

UNKNOWN = -1
_SLACK = 1e-6
"""Pixels. Rounding must not push a point on the edge out of the image."""


@dataclass(frozen=True)
class Keypoints(Field):
    """They belong to `Boxes`, which moves them and drops their rows. As a `Field`, they are cached with it."""

    points: NDArray[np.float64]
    """Objects x keypoints x (x, y, visibility). All are 0 for one that is unlabelled or outside."""
    partners: NDArray[np.int16]
    """Objects x keypoints: which keypoint each becomes in a mirror, or `UNKNOWN`."""

    def rows(self, rows: NDArray[Any]) -> Self:
        return type(self)(self.points[rows], self.partners[rows])

    def within(self, height: int, width: int) -> Self:
        x, y, visibility = np.moveaxis(self.points, 2, 0)
        inside = (
            (visibility > 0) & (np.minimum(x, y) >= -_SLACK) & (np.maximum(x - width, y - height) <= _SLACK)
        )
        return replace(self, points=np.where(inside[..., None], self.points, 0))

    def moved(self, matrix: Matrix) -> Self:
        return self.at(points_moved(self.points[..., :2], matrix), self.points[..., 2], mirrors(matrix))

    def at(self, places: NDArray[Any], visibility: NDArray[Any], mirrored: bool) -> Self:
        points = np.dstack([places, visibility]).astype(np.float64)
        if mirrored:
            if (points[..., 2][self.partners == UNKNOWN] > 0).any():
                raise ServerError(
                    "has keypoints whose names do not tell which swap places in a flip. Under `source:`, list "
                    "them as `flip_pairs: [[0, 1], [2, 3]]`, by number or name, or write `flip_pairs: []`."
                )
            order = np.where(self.partners == UNKNOWN, np.arange(points.shape[1]), self.partners)
            points = np.take_along_axis(points, order[..., None], 1)
        return replace(self, points=points)

    def output(self) -> object:
        return AsTensor(self.points.astype(np.float32))


def triangle(height: int, width: int) -> NDArray[np.float32]:
    """Three points to send through a transform whose code is not ours, to learn whether it mirrors."""
    return np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]], np.float32) * np.array([width, height], np.float32)


def is_mirrored(moved_triangle: Any) -> bool:
    first, second, third = np.asarray(moved_triangle, np.float64)
    return mirrors(np.array([second - first, third - first]))
