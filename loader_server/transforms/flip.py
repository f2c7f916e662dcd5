"""RandomHorizontalFlip and RandomVerticalFlip."""

from typing import ClassVar

import cv2
import numpy as np
from numpy.typing import NDArray

from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.transform import Occasional


class _RandomFlip(Occasional):
    ignores_values = True
    stackable = True
    horizontal: ClassVar[bool]

    def apply(self, sample: Sample) -> None:
        sample.flip(self.horizontal)

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels:
        chosen = draws[:, 0] < self.p
        if chosen.any():
            images[chosen] = self._flip_stack(images[chosen])
        return images

    def _flip_stack(self, images: Pixels) -> Pixels:
        return images[:, ::-1]


class RandomHorizontalFlip(_RandomFlip):
    horizontal = True

    def _flip_stack(self, images: Pixels) -> Pixels:
        return np.asarray(cv2.flip(images.reshape(-1, *images.shape[2:]), 1), np.uint8).reshape(images.shape)


class RandomVerticalFlip(_RandomFlip):
    horizontal = False
