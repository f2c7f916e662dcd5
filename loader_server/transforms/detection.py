"""The transforms of SSD's recipe that move or drop objects."""

from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from loader_server.errors import ServerError
from loader_server.sample.boxes import Boxes, Corners
from loader_server.sample.reader import Region
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import Draws, Filling, Probability, Transform, Zooms, between, pick

_ROUNDS = 100
"""Of picking an overlap and trying windows. Without an option of 1, torchvision may go on for ever."""


class RandomZoomOut(Filling):
    fixed_draws = 4

    side_range: Zooms = (1.0, 4.0)
    p: Probability = 0.5

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.side_range[0] < 1:
            raise ValueError(f"side_range should start at 1 or more, not {list(self.side_range)}.")
        return self

    def __call__(self, sample: Sample, draws: Draws) -> None:
        if draws[0] < self.p:
            zoom = between(draws[1], *self.side_range)
            down, across = (int(side * zoom) - side for side in sample.size)
            left, top = int(across * draws[2]), int(down * draws[3])
            sample.pad((left, top, across - left, down - top), self.fill)


class _OnBoxes(Transform):
    ignores_values = True

    def _boxes(self, sample: Sample) -> dict[str, Boxes]:
        if not (boxes := sample.of_type(Boxes)):
            raise ServerError(
                f"has no boxes for {type(self).__name__}. Remove that, or use a source with boxes."
            )
        return boxes


class RandomIoUCrop(_OnBoxes):
    fixed_draws = 1

    min_scale: Probability = 0.3
    max_scale: Probability = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    trials: int = Field(40, ge=1, le=10_000)

    def __call__(self, sample: Sample, draws: Draws) -> None:
        fields = self._boxes(sample)
        corners = np.vstack([boxes.corners for boxes in fields.values()])
        if window := self.window(*sample.size, corners, np.random.default_rng(int(draws[0] * 2**53))):
            top, left, height, width = window
            edges = np.array([[left, top, left + width, top + height]], float)
            for name, boxes in fields.items():
                sample.fields[name] = boxes.only(_centred(boxes.corners, edges)[0])
            sample.crop(window)

    def window(self, height: int, width: int, boxes: Corners, random: np.random.Generator) -> Region | None:
        """The first that overlaps a box enough, and holds its centre. None leaves the image as it is."""
        for _ in range(_ROUNDS if len(boxes) else 0):
            least = pick(random.random(), self.sampler_options or (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1))
            if least >= 1:
                break
            scales, places = random.random((2, self.trials, 2))
            sizes = np.floor((self.min_scale + scales * (self.max_scale - self.min_scale)) * (width, height))
            starts = np.floor(((width, height) - sizes) * places)
            windows, (across, down) = np.hstack([starts, starts + sizes]), sizes.T
            fits = (_centred(boxes, windows) & (_overlaps(boxes, windows) >= least)).any(1)
            fits &= (self.min_aspect_ratio * down <= across) & (across <= self.max_aspect_ratio * down)
            if fits[first := fits.argmax()]:
                return int(starts[first, 1]), int(starts[first, 0]), int(down[first]), int(across[first])
        return None


def _centred(boxes: Corners, windows: Corners) -> NDArray[np.bool_]:
    """Windows x boxes: whether the box's centre is inside."""
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    left, top, right, bottom = windows.T[..., None]
    return np.asarray((left < x) & (x < right) & (top < y) & (y < bottom))


def _overlaps(boxes: Corners, windows: Corners) -> NDArray[np.float64]:
    """Windows x boxes: the intersection over the union."""
    one, other = boxes.T[:, None], windows.T[..., None]
    shared = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod(0)
    return np.asarray(shared / ((one[2:] - one[:2]).prod(0) + (other[2:] - other[:2]).prod(0) - shared))


class SanitizeBoundingBoxes(_OnBoxes):
    min_size: float = Field(1.0, ge=1)
    min_area: float = Field(1.0, ge=1)
    labels_getter: str | None = "default"
    """It has no effect: all that belongs to an object goes with its box."""

    def __call__(self, sample: Sample, draws: Draws) -> None:
        for name, boxes in self._boxes(sample).items():
            sides = (boxes.corners[:, 2:] - boxes.corners[:, :2]).astype(np.float32)
            sample.fields[name] = boxes.only(
                (sides.min(1) >= self.min_size) & (sides.prod(1) >= self.min_area)
            )
