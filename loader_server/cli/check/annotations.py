"""Counts a dataset's objects, keypoints and mask values for each class, as the source gives them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from loader_server.sample.boxes import Boxes
from loader_server.sample.mask import Labels, Mask
from loader_server.sample.sample import Sample


@dataclass
class Tally:
    """For one field. Each counter goes by label."""

    images: Counter[int] = field(default_factory=Counter)
    items: Counter[int] = field(default_factory=Counter)
    """Objects, or a mask's pixels."""
    keypoints: Counter[int] = field(default_factory=Counter)
    """Those that are labelled."""
    empty: int = 0
    """Images with no object."""
    ignore: int | None = None
    """The value that a mask is padded with. None for objects."""

    def add(self, other: "Tally") -> None:
        self.images.update(other.images)
        self.items.update(other.items)
        self.keypoints.update(other.keypoints)
        self.empty, self.ignore = self.empty + other.empty, other.ignore


def tallies(sample: Sample) -> dict[str, Tally]:
    found: defaultdict[str, Tally] = defaultdict(Tally)
    for name, boxes in sample.of_type(Boxes).items():
        tally, labels = found[name], boxes.labels.tolist()
        tally.items.update(labels)
        tally.empty = int(not labels)
        if boxes.keypoints:
            tally.keypoints.update(np.repeat(labels, (boxes.keypoints.points[..., 2] > 0).sum(1)).tolist())
    for name, mask in sample.of_type(Mask).items():
        found[name].items.update(_histogram(mask.values))
        found[name].ignore = mask.fill
    for tally in found.values():
        tally.images.update(tally.items.keys())
    return dict(found)


def _histogram(values: Labels) -> dict[int, int]:
    if values.dtype == np.uint8:  # NumPy would sort them, which takes longer than decoding the image.
        counts = Image.fromarray(values.reshape(-1, values.shape[-1])).histogram()
        return {value: count for value, count in enumerate(counts) if count}
    return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))
