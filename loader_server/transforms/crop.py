"""CenterCrop and RandomCrop."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from loader_server.errors import ServerError
from loader_server.sample.field import Sides
from loader_server.sample.reader import Pixels
from loader_server.sample.sample import Sample
from loader_server.transforms.conversion import Conversion
from loader_server.transforms.pad import Padding, PaddingMode, pad_stack, sides_of
from loader_server.transforms.transform import Draws, Fill, Size, Transform, keeps_black


class CenterCrop(Transform):
    size: Size

    def __call__(self, sample: Sample, draws: Draws) -> None:
        rows, columns = self.size
        down, across = max(0, rows - sample.size[0]), max(0, columns - sample.size[1])
        sample.pad((across // 2, down // 2, (across + 1) // 2, (down + 1) // 2))
        height, width = sample.size
        sample.crop((round((height - rows) / 2), round((width - columns) / 2), rows, columns))

    def commutes(self, conversion: Conversion) -> bool:
        return keeps_black((0,), conversion)


class RandomCrop(Transform):
    stackable = True

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: Fill = (0,)
    padding_mode: PaddingMode = "constant"

    @property
    def draws(self) -> int:
        return 2

    def __call__(self, sample: Sample, draws: Draws) -> None:
        sample.pad(self._sides(*sample.size), self.fill, self.padding_mode)
        (height, width), (rows, columns) = sample.size, self.size
        if height < rows or width < columns:
            raise ServerError(
                f"is {width} x {height} at RandomCrop, which cuts {columns} x {rows}. "
                "Resize it first, or set pad_if_needed: true."
            )
        sample.crop(
            (int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns)
        )

    def commutes(self, conversion: Conversion) -> bool:
        fills = (self.padding or self.pad_if_needed) and self.padding_mode == "constant"
        return not fills or keeps_black(self.fill, conversion)

    def on_stack(self, images: Pixels, draws: NDArray[np.float64]) -> Pixels | None:
        padded = pad_stack(images, self._sides(*images.shape[1:3]), self.fill, self.padding_mode)
        if padded is None or padded.shape[1] < self.size[0] or padded.shape[2] < self.size[1]:
            return None
        windows = sliding_window_view(padded, (1, *self.size, padded.shape[3]))[:, :, :, 0, 0]
        top, left = (draws * windows.shape[1:3]).astype(np.intp).T
        crops: Pixels = windows[np.arange(len(windows)), top, left]
        return crops

    def _sides(self, height: int, width: int) -> Sides:
        left, top, right, bottom = sides_of(self.padding or (0, 0, 0, 0))
        if not self.pad_if_needed:
            return left, top, right, bottom
        down, across = (
            max(0, self.size[0] - height - top - bottom),
            max(0, self.size[1] - width - left - right),
        )
        return left + across, top + down, right + across, bottom + down
